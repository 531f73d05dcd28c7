"""Short notes that clients and containers leave each other, in one Modal Dict.

Unlike a file on a volume, a note is visible at once, and of two writers exactly one can be first.
Modal drops a note after seven idle days, so nothing is kept here that cannot be worked out again.
"""

from dataclasses import dataclass, field, replace
from typing import Self

import modal

from modal_resources.cloud.account import patient, translated

NAME = "speedrun-jobs"


@dataclass(frozen=True)
class Board:
    prefix: str = ""
    # Two handles, so that reading creates nothing.
    _reader: modal.Dict = field(default_factory=lambda: modal.Dict.from_name(NAME))
    _writer: modal.Dict = field(
        default_factory=lambda: modal.Dict.from_name(NAME, create_if_missing=True)
    )

    def __truediv__(self, name: str) -> Self:
        """The part of the board whose keys start with `name`."""
        return replace(self, prefix=f"{self.prefix}{name}/")

    def get(self, key: str) -> str | None:
        """Does not wait for an outage to end, so that those who poll can go on."""
        with translated():
            try:
                note: str | None = self._reader.get(self.prefix + key)
            except modal.exception.NotFoundError:
                return None
        return note

    @patient
    def put(self, key: str, note: str) -> None:
        self._writer.put(self.prefix + key, note)

    @patient
    def settle(self, key: str, note: str) -> str | None:
        """Offer a note. Returns the first that anybody offered for this key, which stands."""
        self._writer.put(self.prefix + key, note, skip_if_exists=True)
        return self.get(key)
