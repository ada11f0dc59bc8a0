"""Tables and values, for people to read."""

import json
from collections.abc import Iterable, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """Indented columns. A heading that starts with `>` aligns right; headings that are all empty are left out."""
    headings = [heading.removeprefix(">") for heading in header]
    cells = [[str(cell) for cell in row] for row in rows]
    cells = [headings] * bool(cells and any(headings)) + cells
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligns = [str.rjust if heading.startswith(">") else str.ljust for heading in header]
    return [
        "  " + "  ".join(align(cell, width) for align, cell, width in zip(aligns, row, widths, strict=True)).rstrip()
        for row in cells
    ]


def as_written(value: object) -> str:
    """As a config file has it, with its accents and infinities."""
    return json.dumps(value, ensure_ascii=False, default=str)


def times(count: int) -> str:
    return f"×{count}" if count > 1 else ""
