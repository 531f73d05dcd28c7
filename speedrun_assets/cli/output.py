"""The terminal. Results go to standard output, and everything else to standard error."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from speedrun_assets.reports.markup import plain, text_table

_MOST_FOLDED_ROWS = 200

# Nothing that these print is read as markup.
out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def print_json(figures: Mapping[str, Any]) -> None:
    print(json.dumps(figures, allow_nan=False), flush=True)


def print_text(text: str) -> None:
    out.print(plain(text))


def print_result(figures: Mapping[str, Any], text: str, as_json: bool) -> None:
    print_json(figures) if as_json else print_text(text)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = [["" if cell is None else cell for cell in row] for row in rows]
    # A pipe has no width to respect, and folding takes a millisecond a row.
    if not out.is_terminal or len(cells) > _MOST_FOLDED_ROWS:
        print(text_table(headers, cells), flush=True)
        return
    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(Text(plain(header)), overflow="fold")
    for row in cells:
        table.add_row(*(Text(plain(cell)) for cell in row))
    out.print(table, soft_wrap=False)


def say(message: str, *, warning: bool = False) -> None:
    err.print(plain(message), style="yellow" if warning else "dim")


def complain(message: str) -> None:
    err.print(Text.assemble(("Error: ", "bold red"), plain(message)))
