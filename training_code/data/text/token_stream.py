"""A corpus as one ordered stream of tokens, which can be taken up again from any point.

tiktoken releases the interpreter's lock, so its workers are threads: they share one vocabulary,
copy nothing between processes, and leave no process behind after a kill.
"""

import itertools
import re
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import numpy.typing as npt
import tiktoken
from tiktoken_ext.openai_public import ENDOFTEXT

from training_code.data.shards import TOKEN, Tokens
from training_code.data.text.documents import Piece
from training_code.data.text.tokenizer import gpt2

_BATCH_CHARS = 2**18
# A token always ends here, so cutting a literal delimiter at this point keeps it plain text.
_INSIDE_DELIMITER = re.compile(r"(?<=<\|)(?=endoftext\|>)")

Input = Callable[[], Iterator[Piece]]


@dataclass(frozen=True)
class StreamPosition:
    """So many tokens past the start of a piece of a file."""

    file: int = 0
    piece: int = 0
    tokens: int = 0
    empty_documents: int = 0
    """Seen before that piece."""
    fields: tuple[str, ...] = ()
    """Of the tables that were read so far."""


class TokenStream:
    def __init__(self, inputs: Sequence[Input], start: StreamPosition, workers: int) -> None:
        self._before: dict[int, tuple[int, int]] = {}
        """By file with any text, the documents and the ready-made tokens that came before it."""
        self._batches = _encoded(self._batched(inputs, replace(start, tokens=0)), workers)
        self._held: Tokens = np.empty(0, TOKEN)
        self.position = start
        for _ in self.take(start.tokens):
            pass

    def take(self, tokens: int) -> Iterator[Tokens]:
        """The next `tokens`, or as many as are left."""
        while tokens and self.has_more():
            block, self._held = self._held[:tokens], self._held[tokens:]
            self.position = replace(self.position, tokens=self.position.tokens + len(block))
            tokens -= len(block)
            yield block

    def has_more(self) -> bool:
        while not len(self._held) and (batch := next(self._batches, None)):
            self.position, self._held = batch
        return len(self._held) > 0

    def close(self) -> None:
        self._batches.close()

    def files_in(self, documents: int, tokens: int) -> tuple[int, ...]:
        """Those that the stream's first `tokens` came from, in which so many `documents` start."""
        end = max(documents, 1), max(tokens, 1)
        return tuple(file for file, (d, t) in self._before.items() if d < end[0] and t < end[1])

    def _batched(
        self, inputs: Sequence[Input], start: StreamPosition
    ) -> Iterator[tuple[StreamPosition, list[Piece]]]:
        """Pieces in batches, each with where it starts. The last is empty, and marks the end."""
        batch: list[Piece] = []
        chars = documents = ready = 0
        empty, fields, skipped = start.empty_documents, dict.fromkeys(start.fields), start.piece
        for file in range(start.file, len(inputs)):
            for index, piece in itertools.islice(enumerate(inputs[file]()), skipped, None):
                if not piece.text:
                    empty += piece.opens
                    continue
                if file not in self._before:
                    self._before[file] = documents, ready
                for field in piece.fields:
                    fields[field] = None
                documents += piece.opens
                ready += len(piece.text) // TOKEN.itemsize if isinstance(piece.text, bytes) else 0
                batch.append(piece)
                chars += len(piece.text) + len(ENDOFTEXT)
                if chars >= _BATCH_CHARS:
                    yield replace(start, fields=tuple(fields)), batch
                    start, batch, chars = StreamPosition(file, index + 1, 0, empty), [], 0
            skipped = 0
        yield replace(start, fields=tuple(fields)), batch
        yield StreamPosition(len(inputs), 0, 0, empty, tuple(fields)), []


def _encoded(
    batches: Iterator[tuple[StreamPosition, list[Piece]]], workers: int
) -> Generator[tuple[StreamPosition, Tokens], None, None]:
    """In order, with no more read ahead than keeps the workers busy."""
    encoding = gpt2()
    pending: deque[tuple[StreamPosition, Future[Tokens]]] = deque()
    pool = ThreadPoolExecutor(workers, "tokenizer")
    try:
        while True:
            for start, batch in itertools.islice(batches, 2 * workers + 1 - len(pending)):
                pending.append((start, pool.submit(_encode, encoding, batch)))
            if not pending:
                return
            start, tokens = pending.popleft()
            yield start, tokens.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _encode(encoding: tiktoken.Encoding, batch: list[Piece]) -> Tokens:
    """One call for the whole batch, because each call has to win the interpreter's lock back."""
    if ready := [piece.text for piece in batch if isinstance(piece.text, bytes)]:
        assert len(ready) == len(batch), "a corpus is either text or tokens"
        return np.frombuffer(b"".join(ready), TOKEN)
    runs: list[list[str]] = [[]]
    for text, opens, _ in batch:
        assert isinstance(text, str)
        first, *others = _INSIDE_DELIMITER.split(text) if ENDOFTEXT in text else [text]
        if opens:
            runs[-1] += [ENDOFTEXT, first]
        else:
            runs.append([first])
        runs += ([other] for other in others)
    parts = [_encode_text(encoding, "".join(run)) for run in runs]
    return np.concatenate(parts).astype(TOKEN)


def _encode_text(encoding: tiktoken.Encoding, text: str) -> npt.NDArray[np.uint32]:
    try:
        return encoding.encode_to_numpy(text, allowed_special="all")
    except UnicodeEncodeError:  # half of a surrogate pair, which `encode` replaces
        return np.array(encoding.encode(text, allowed_special="all"), np.uint32)
