"""Tables for the terminal."""

from collections.abc import Iterable, Sequence

from rich.table import Column, Table
from rich.text import Text


def make_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Cells are plain text, whatever markup or control characters they hold."""
    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text("".join(c if c.isprintable() else " " for c in str(cell))) for cell in row))
    return table
