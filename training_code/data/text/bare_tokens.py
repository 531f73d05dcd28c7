"""GPT-2's tokens as other trainers keep them: without a header as nanoGPT does, or as .npy."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from training_code.data.shards import TOKEN, Tokens
from training_code.data.spec import EOT
from training_code.errors import SpeedrunError

_BLOCK_TOKENS = 2**17
_WIDTHS = ("<u8", "<u4", "<u2")
"""Narrow ids that are read as wide ones come out far beyond the vocabulary, so the first fits."""
_TELLING_TOKENS = 1000
"""So many of GPT-2's tokens are never all single bytes."""


def read(path: Path, format: str) -> Iterator[Tokens]:
    dtype, offset = _npy_layout(path) if format == "npy" else (_width(path), 0)
    with path.open("rb") as file:
        file.seek(offset)
        first = True
        while len(block := np.fromfile(file, dtype, _BLOCK_TOKENS)):
            low, top = int(block.min()), int(block.max())
            if low < 0 or top > EOT:
                raise _foreign(path, f"it holds the id {low if low < 0 else top:,}")
            if first and top < 256 and len(block) >= _TELLING_TOKENS:
                raise _foreign(path, f"its ids end at {top}, as those of single characters do")
            first = False
            yield block.astype(TOKEN)


def _width(path: Path) -> np.dtype[Any]:
    size_bytes = path.stat().st_size
    if size_bytes % TOKEN.itemsize:
        raise _foreign(path, "it has an odd number of bytes")
    whole = (dtype for dtype in map(np.dtype, _WIDTHS) if size_bytes % dtype.itemsize == 0)
    fitting = (d for d in whole if np.fromfile(path, d, _BLOCK_TOKENS).max(initial=0) <= EOT)
    return next(fitting, TOKEN)


def _npy_layout(path: Path) -> tuple[np.dtype[Any], int]:
    try:
        array = np.lib.format.open_memmap(path, "r")
    except Exception as error:  # numpy parses the header as Python, with all of its errors
        raise _foreign(path, f"it is not a whole array of numbers ({error})") from None
    if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
        raise _foreign(path, f"it is not rows of whole numbers, but of {array.dtype}")
    return array.dtype, array.offset


def _foreign(path: Path, cause: str) -> SpeedrunError:
    return SpeedrunError(
        f"{path} does not hold GPT-2's tokens: {cause}. Name the text that it was made from."
    )
