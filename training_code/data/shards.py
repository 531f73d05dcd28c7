"""llm.c's shard format: a header of 256 int32 (magic, version, count), then uint16 tokens."""

import os
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
import numpy.typing as npt

from training_code.data.spec import MAX_SHARD_TOKENS, DataFile
from training_code.errors import SpeedrunError
from training_code.runs.files import publishing, sha256_of

MAGIC = 20240520
VERSION = 1
HEADER_BYTES = 1024
TOKEN = np.dtype("<u2")

_BLOCK_TOKENS = 2**19
_LLAMA_MAGIC = 20240801
_FIELDS = struct.Struct("<3i")

Tokens = npt.NDArray[np.uint16]


def header(tokens: int) -> bytes:
    return _FIELDS.pack(MAGIC, VERSION, tokens).ljust(HEADER_BYTES, b"\0")


def shard_bytes(tokens: int) -> int:
    return HEADER_BYTES + tokens * TOKEN.itemsize


def parse_header(head: bytes, size_bytes: int, name: object) -> int:
    """The token count in `head`, the first bytes of a shard of `size_bytes`."""
    remedy = "Copy or make it again."
    if len(head) < HEADER_BYTES:
        raise SpeedrunError(
            f"{name} is truncated: its {len(head)} bytes are less than a shard's header. {remedy}"
        )
    magic, version, tokens = _FIELDS.unpack_from(head)
    if magic == _LLAMA_MAGIC:
        raise SpeedrunError(f"{name} holds Llama 3 tokens. Use shards of GPT-2 tokens.")
    if (magic, version) != (MAGIC, VERSION) or tokens < 0:
        raise SpeedrunError(
            f"{name} is not a GPT-2 token shard: it starts with {magic} and {version}, "
            f"where llm.c's format has {MAGIC} and {VERSION}. {remedy} If it is meant to have no "
            "header, put it in a folder on this machine without any shard that has one."
        )
    if size_bytes != shard_bytes(tokens):
        fault = "truncated" if size_bytes < shard_bytes(tokens) else "too long"
        raise SpeedrunError(
            f"{name} is {fault}: its {tokens:,} tokens take {shard_bytes(tokens):,} bytes, "
            f"and it has {size_bytes:,}. {remedy}"
        )
    return int(tokens)


def shard_tokens(path: Path) -> int:
    """How many tokens a shard holds. Reads only its header, and refuses a damaged one."""
    try:
        with path.open("rb", buffering=0) as file:
            head, size_bytes = file.read(HEADER_BYTES), os.fstat(file.fileno()).st_size
    except FileNotFoundError:
        raise SpeedrunError(
            f"{path} is missing. Restore it, or prepare the data again with `speedrun data`."
        ) from None
    except OSError as error:
        raise SpeedrunError(f"{path} cannot be read: {error.strerror}.") from None
    return parse_header(head, size_bytes, path)


def open_shard(path: Path) -> Tokens:
    """A shard's tokens, read-only and memory-mapped."""
    tokens = shard_tokens(path)
    # A plain view, because slicing a np.memmap costs several times as much.
    return np.asarray(np.memmap(path, TOKEN, "r", offset=HEADER_BYTES, shape=(tokens,)))


def validation_sequences(path: Path, val_tokens: int, seq_len: int) -> Tokens:
    """The top of the validation shard, as a [sequences, seq_len + 1] view."""
    tokens = open_shard(path)[: val_tokens + 1]
    if len(tokens) <= val_tokens:
        raise SpeedrunError(
            f"{path} holds {len(tokens):,} tokens, too few for val_tokens={val_tokens}. "
            "Use more data, or lower val_tokens."
        )
    return np.lib.stride_tricks.sliding_window_view(tokens, seq_len + 1)[::seq_len]


def write_shard(path: Path, tokens: npt.ArrayLike) -> DataFile:
    """Write a shard that is either whole or absent."""
    ids = np.asarray(tokens).ravel()
    body = np.ascontiguousarray(ids, TOKEN)
    if ids.dtype != TOKEN and not np.array_equal(ids, body):
        raise ValueError(f"The token ids for {path} do not fit 16 bits.")
    return write_blocks(path, [body])


def write_blocks(path: Path, blocks: Iterable[Tokens]) -> DataFile:
    """Write a shard as its tokens arrive, holding none of them."""
    with publishing(path) as scratch:
        with scratch.open("wb") as file:
            file.seek(HEADER_BYTES)
            tokens = sum(file.write(block.data) for block in blocks) // TOKEN.itemsize
            if tokens > MAX_SHARD_TOKENS:
                raise SpeedrunError(f"{path} would exceed 2**31 tokens. Use smaller shards.")
            file.seek(0)
            file.write(header(tokens))
        return DataFile(path.name, tokens, sha256_of(scratch))


def read_blocks(file: IO[bytes], tokens: int = MAX_SHARD_TOKENS) -> Iterator[Tokens]:
    """Up to `tokens` from where `file` stands. Unlike a map, this leaves nothing in memory."""
    while block := file.read(min(tokens, _BLOCK_TOKENS) * TOKEN.itemsize):
        tokens -= len(block) // TOKEN.itemsize
        yield np.frombuffer(block, TOKEN)


def blocks_of(path: Path, tokens: int = MAX_SHARD_TOKENS) -> Iterator[Tokens]:
    with path.open("rb") as file:
        file.seek(HEADER_BYTES)
        yield from read_blocks(file, tokens)
