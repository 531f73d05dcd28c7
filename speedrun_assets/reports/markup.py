"""Users' text in Markdown, HTML and the terminal, where it must stay text."""

import base64
import re
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# Only where it would act, so that a page also reads well as text. GitHub adds emoji and mentions.
_MARKDOWN = re.compile(
    r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|<(?! )|&(?=#|\w+;)|(?<!\S)#|^[-+>=]|@(?=\w)"
    r"|:(?=//|[\w+-]+:)|(?<=www)\."
)


def plain(text: object) -> str:
    """With escape codes and other control characters made visible."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], str(text))


def nearby(path: object) -> str:
    """From the current folder, if it lies below that."""
    return str(path).removeprefix(f"{Path.cwd()}/")


def short_number(number: float) -> str:
    """As 0.5, 2,500, 492k or 3.04B."""
    for unit, letter, least in ((1e12, "T", 1), (1e9, "B", 1), (1e6, "M", 1), (1e3, "k", 10)):
        if abs(rounded := float(f"{number:.3g}")) >= least * unit:
            return f"{rounded / unit:g}{letter}"
    return f"{number:,g}"


def shortened(text: str, chars: int) -> str:
    return text if len(text) <= chars else f"{text[: chars // 2]}…{text[1 - chars // 2 :]}"


def markdown(text: object) -> str:
    """On one line, with nothing that Markdown would act on."""
    return _MARKDOWN.sub(r"\\\g<0>", " ".join(plain(text).split()))


def narrow(text: str) -> str:
    """As Markdown for an asset's page, which shows 35 characters of a line on a laptop."""
    return "  \n".join(map(markdown, textwrap.wrap(text, 35, break_on_hyphens=False)))


def markdown_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    header, *body = ("| " + " | ".join(map(markdown, row)) + " |" for row in (headers, *rows))
    return "\n".join([header, "|" + " --- |" * len(headers), *body])


def text_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [list(map(plain, row)) for row in (headers, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def png_address(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()


def markdown_image(png: bytes, description: str) -> str:
    return f"![{markdown(description)}]({png_address(png)})"
