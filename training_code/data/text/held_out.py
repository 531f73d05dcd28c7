"""The validation documents, so that training's copies of them can be left out."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from training_code.data.shards import TOKEN, Tokens
from training_code.data.spec import EOT

_OPENING_TOKENS = 2**14
"""A document is known by so many of its first tokens, so none has to be held whole."""


class HeldOut:
    def __init__(self, val: Iterable[Tokens], following: Iterable[Tokens]) -> None:
        """`following` starts with the rest of the last document, if validation cut it in two."""
        self.repeats = 0
        """Found by the latest `sift`."""
        blocks = itertools.chain(val, _until_a_document(following))
        self._keys = {key for _, _, keys in _keyed(blocks) for key in keys}

    def sift(self, blocks: Iterable[Tokens], drop: bool) -> Iterator[Tokens]:
        self.repeats, in_repeat = 0, False
        for tokens, starts, keys in _keyed(blocks):
            # The first part goes on with the document that the block before ended in.
            repeated = np.array([in_repeat, *(key in self._keys for key in keys)])
            self.repeats, in_repeat = self.repeats + int(repeated[1:].sum()), repeated[-1]
            if drop and repeated.any():
                tokens = tokens[np.repeat(~repeated, np.diff([0, *starts, len(tokens)]))]
            yield tokens


def _until_a_document(blocks: Iterable[Tokens]) -> Iterator[Tokens]:
    for block in itertools.islice(blocks, 1):
        yield block[: min(np.flatnonzero(block == EOT)[:1], default=_OPENING_TOKENS)]


def _keyed(blocks: Iterable[Tokens]) -> Iterator[tuple[Tokens, list[int], list[int]]]:
    """Blocks that cut no document's opening, with where their documents start, and the keys."""
    held: Tokens = np.empty(0, TOKEN)
    for block in itertools.chain(blocks, [None]):
        tokens = held if block is None else np.concatenate([held, block])
        starts, end = np.flatnonzero(tokens == EOT).tolist(), len(tokens)
        if block is not None and starts and end - starts[-1] < _OPENING_TOKENS:
            end = starts.pop()
        tokens, held, raw = tokens[:end], tokens[end:], tokens.tobytes()
        spans = itertools.pairwise([*starts, end])
        yield tokens, starts, [hash(raw[2 * a : 2 * min(b, a + _OPENING_TOKENS)]) for a, b in spans]
