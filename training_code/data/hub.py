"""Files of hub data sets, at a pinned revision, retried and verified.

The hub's client checks only a download's size, gives up at one 503, and trusts that a mirror obeys
`Range`. So its session, addresses and credentials are used here, and its download loop is not.
"""

import io
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import httpx2
from huggingface_hub import HfApi, constants, get_hf_file_metadata, get_session, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, OfflineModeIsEnabled
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from training_code.data.spec import HubFile
from training_code.errors import SpeedrunError
from training_code.files import publishing

WAITS_S = (0.5, 1.0, 2.0, 4.0, 8.0)
"""Before each further try."""
_LONGEST_WAIT_S = 300.0
_TIMEOUT_S = 30.0

T = TypeVar("T")

OnBytes = Callable[[int], None]
"""Called with how many bytes of a file have arrived."""


class BadReplyError(Exception):
    """The reply arrived and is wrong. Another try may do better."""


class RangeIgnoredError(Exception):
    """The server would send all that comes before the wanted bytes."""


def download(repo: str, revision: str, name: str, to: Path) -> Path:
    """One file of a data set. A copy that is already at `to` is kept if it has the hub's hash."""
    file = describe(repo, revision, name)
    if not file.matches(to):
        fetch(file, to)
    return to


def describe(repo: str, revision: str, name: str) -> HubFile:
    """What the hub says of a file: its commit, its size and its hash."""
    url = _url(repo, revision, name)
    what = f"hf://datasets/{repo}@{revision}/{name}"
    reply = retrying(lambda: get_hf_file_metadata(url, timeout=_TIMEOUT_S), what)
    digest = (reply.etag or "").lower()
    if reply.size is None or not re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", digest):
        raise SpeedrunError(
            f"{endpoint()} gives no size and hash for {what}, so a download cannot be verified. "
            "Set HF_ENDPOINT to another mirror, or unset it."
        )
    pinned = revision if re.fullmatch(r"[0-9a-f]{40}", revision) else reply.commit_hash
    return HubFile(repo, pinned or revision, name, reply.size, digest)


def describe_folder(repo: str, revision: str, folder: str) -> list[HubFile]:
    """Every file below a folder, at the commit that `revision` names now."""
    api = HfApi(endpoint=endpoint())

    def ask() -> list[HubFile]:
        commit = api.dataset_info(repo, revision=revision, timeout=_TIMEOUT_S).sha or revision
        tree = api.list_repo_tree(
            repo, folder, recursive=True, revision=commit, repo_type="dataset"
        )
        return [
            HubFile(
                repo, commit, item.path, item.size, item.lfs.sha256 if item.lfs else item.blob_id
            )
            for item in tree
            if isinstance(item, RepoFile)
        ]

    return retrying(ask, f"hf://datasets/{repo}@{revision}/{folder}")


def fetch(file: HubFile, to: Path, on_bytes: OnBytes = lambda _: None) -> None:
    """Download a whole file. It appears at `to` only once it has the hub's hash."""
    with publishing(to) as scratch, scratch.open("ab", buffering=0) as out:

        def attempt() -> None:
            for block in _stream(file, scratch.stat().st_size, file.size_bytes):
                out.write(block)
                on_bytes(scratch.stat().st_size)
            if not file.matches(scratch):
                out.truncate(0)
                raise BadReplyError("its content does not have the hash that the hub gives")

        retrying(attempt, file.address)


def read_range(file: HubFile, start: int, stop: int, *, may_skip: bool = True) -> bytes:
    """Part of a file. No hash covers a part, so it is read twice and the two must agree."""

    def attempt() -> bytes:
        first, second = (b"".join(_stream(file, start, stop, may_skip)) for _ in range(2))
        if first != second:
            raise BadReplyError("two reads of the same bytes differ")
        return first

    return retrying(attempt, file.address)


class RangedFile(io.RawIOBase):
    """A file on the hub, for readers that seek. Reading may raise `RangeIgnoredError`."""

    def __init__(self, file: HubFile) -> None:
        self._file, self._at = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._file.size_bytes)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        stop = min(self._at + len(buffer), self._file.size_bytes)
        part = read_range(self._file, self._at, stop, may_skip=False)
        buffer[: len(part)] = part
        self._at += len(part)
        return len(part)


def retrying(attempt: Callable[[], T], what: str) -> T:
    """Call `attempt` until it works, while its failure is of a kind that passes."""
    waits_s = iter(WAITS_S)
    while True:
        asked_s = 0.0
        try:
            return attempt()
        except (OfflineModeIsEnabled, LocalEntryNotFoundError, ValueError) as error:
            if constants.is_offline_mode():
                raise SpeedrunError(f"Cannot fetch {what}: unset HF_HUB_OFFLINE.") from None
            cause = str(error.__cause__ or error)
        except HfHubHTTPError as error:
            status, asked = (
                error.response.status_code,
                error.response.headers.get("Retry-After", ""),
            )
            if status < 500 and status not in (408, 429):
                raise _refusal(status, what) from None
            cause, asked_s = f"status {status}", float(asked) if asked.isdecimal() else 0.0
        except (httpx2.RequestError, BadReplyError) as error:
            cause = str(error) or type(error).__name__
        if (wait_s := next(waits_s, None)) is None:
            raise SpeedrunError(
                f"Could not fetch {what} from {endpoint()} in {len(WAITS_S) + 1} tries: "
                f"{cause.rstrip('.')}. Check the connection and HF_ENDPOINT, then run this again. "
                "Files that are already verified are kept."
            )
        time.sleep(min(max(wait_s, asked_s), _LONGEST_WAIT_S))


def _refusal(status: int, what: str) -> SpeedrunError:
    return SpeedrunError(
        f"{endpoint()} {'does not have' if status == 404 else 'refuses'} {what} "
        f"(status {status}). Check the address and its revision. "
        "For private or gated data, set HF_TOKEN or run `hf auth login`."
    )


def _stream(file: HubFile, start: int, stop: int, may_skip: bool = True) -> Iterator[bytes]:
    """Bytes `start` to `stop`. A cut connection is taken up again for as long as it gains."""
    while start < stop:
        before = start
        try:
            for block in _request(file, start, stop, may_skip):
                start += len(block)
                yield block
        except httpx2.TransportError:
            if start == before:
                raise
        if start == before:
            raise BadReplyError(f"it ends after {start:,} of its {file.size_bytes:,} bytes")


def _request(file: HubFile, start: int, stop: int, may_skip: bool) -> Iterator[bytes]:
    headers = build_hf_headers() | {"Accept-Encoding": "identity"}
    if (start, stop) != (0, file.size_bytes):
        headers["Range"] = f"bytes={start}-{stop - 1}"
    url = _url(file.repo, file.revision, file.path)
    with get_session().stream("GET", url, headers=headers, timeout=_TIMEOUT_S) as reply:
        if reply.status_code == 416:
            return
        hf_raise_for_status(reply)
        at = 0  # where the body starts in the file: at the top, unless the reply says otherwise
        if reply.status_code == 206:
            sent = re.match(r"bytes (\d+)-", reply.headers.get("Content-Range", ""))
            if not sent or (at := int(sent[1])) > start:
                raise BadReplyError("the server sends another range than was asked for")
        if at < start and not may_skip:
            raise RangeIgnoredError
        for block in reply.iter_bytes():
            if wanted := block[max(start - at, 0) : stop - at]:
                yield wanted
            at += len(block)
            if at > stop:
                return


def endpoint() -> str:
    return os.environ.get("HF_ENDPOINT", constants.ENDPOINT).rstrip("/")


def _url(repo: str, revision: str, name: str) -> str:
    return hf_hub_url(repo, name, repo_type="dataset", revision=revision, endpoint=endpoint())
