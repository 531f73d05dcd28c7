"""A file as a stream of text, whatever its compression, byte-order mark and line ends."""

import codecs
import io
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import webencodings
from xopen import xopen

from training_code.data.tables import limits
from training_code.data.tables.rows import broken
from training_code.errors import SpeedrunError

CHUNK_BYTES = 2**18


class EncodingError(SpeedrunError):
    """The bytes are not text in the encoding that was tried."""


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str | None = None
    """None is UTF-8, or what a byte-order mark says."""

    def __str__(self) -> str:
        return str(self.path)

    def or_in(self, encoding: str | None) -> "TextFile":
        """In `encoding` unless it is Unicode throughout, since a folder may hold both kinds."""
        try:
            # ISO 2022 passes for UTF-8, but for its escapes.
            if not encoding or not any("\x1b$" in chunk for chunk in self.chunks()):
                return self
        except EncodingError:
            pass
        return TextFile(self.path, encoding)

    def chunks(self) -> Iterator[str]:
        """The text in pieces, none of them empty, with `\\n` for line ends."""
        line, newlines = 1, io.IncrementalNewlineDecoder(None, translate=True)
        try:
            blocks = self._blocks()
            if self.encoding:
                decoded = codecs.iterdecode(blocks, self.encoding)
            else:
                decoded, _ = webencodings.iter_decode(blocks, "utf-8", errors="strict")
            for part in itertools.chain(decoded, [""]):
                text = newlines.decode(part, final=not part)
                if "\0" in text:
                    line += text.count("\n", 0, text.index("\0"))
                    raise self._not_text(line, "it holds NUL bytes. Save it as UTF-8, without any")
                line += text.count("\n")
                if text:
                    yield text
        except UnicodeDecodeError as error:
            encoding = self.encoding or error.encoding
            line += error.object[: error.start].decode(encoding, "replace").count("\n")
            cause = f"byte 0x{error.object[error.start]:02x} is not {encoding.upper()}"
            raise self._not_text(line, f"{cause}. Save the file as UTF-8") from None
        except UnicodeError as error:
            raise self._not_text(line, f"{error}. Save the file as UTF-8") from None
        except SpeedrunError:
            raise
        except Exception as error:  # each decompressor that xopen may choose has errors of its own
            cause = f"it is damaged or cut short ({error}). Copy it again."
            raise broken(self, line, cause) from None

    def lines(self) -> Iterator[str]:
        """Each line, ending in `\\n`."""
        started: list[str] = []
        number, started_chars = 1, 0
        for chunk in self.chunks():
            *ended, rest = chunk.split("\n")
            started_chars += len(ended[0] if ended else rest)
            if started_chars > limits.RECORD_CHARS:
                raise broken(self, number, limits.too_long())
            if ended:
                ended[0] = "".join([*started, ended[0]])
                number, started, started_chars = number + len(ended), [], len(rest)
                yield from (line + "\n" for line in ended)
            started.append(rest)
        if started_chars:
            yield "".join(started) + "\n"

    def _not_text(self, line: int, cause: str) -> EncodingError:
        return EncodingError(*broken(self, line, f"{cause}.").args)

    def _blocks(self) -> Iterator[bytes]:
        with self.path.open("rb") as stored, xopen(stored, "rb", threads=0) as file:
            if file is stored:  # not packed
                yield from iter(lambda: stored.read(CHUNK_BYTES), b"")
                return
        yield from limits.within_expansion(self._unpack, self)

    def _unpack(self) -> Iterator[tuple[bytes, int, int]]:
        # With no threads, xopen starts no other program and reads no further than it must.
        with self.path.open("rb") as packed, xopen(packed, "rb", threads=0) as file:
            while block := file.read(CHUNK_BYTES):
                yield block, len(block), packed.tell()
