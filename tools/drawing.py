"""Draws a step as SVG: a row for each statement, the tensors that it uses on its right, and values on its left."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby
from xml.sax.saxutils import escape

from lanec.ir.graph import StepGraph, shape_text

from .listing import signature
from .statements import Statement, Use, merged_statements

COLOURS = {  # fill and outline
    "parameter": ("#dcfce7", "#15803d"),
    "constant": ("#dbeafe", "#1d4ed8"),
    "state": ("#ffedd5", "#c2410c"),
    "cache": ("#fed7aa", "#c2410c"),
    "activation": ("#ffffff", "#64748b"),
}
INK, FAINT, FRAME, FRAME_FILL = "#0f172a", "#64748b", "#7c3aed", "#f7f5ff"
FONT = "ui-monospace, Menlo, Consolas, 'DejaVu Sans Mono', monospace"
LETTER = 0.61  # a character's width in these fonts, over its size
MARGIN, TOP, BOX, GAP, CHIP, TRACK, BANNER = 24, 108, 40, 16, 22, 14, 26  # pixels
LONGEST = 52  # characters in a label


def draw(graph: StepGraph, title: str) -> str:
    return _Drawing(graph, title).svg()


class _Drawing:
    def __init__(self, graph: StepGraph, title: str) -> None:
        self.graph, self.title = graph, title
        self.statements = statements = merged_statements(graph)
        self.rows = {statement: row for row, statement in enumerate(statements)}
        self.blocks = [list(run) for _, run in groupby(statements, lambda x: (x.layer, len(x.paths)))]
        self.tops: dict[Statement, float] = {}
        y = float(TOP)
        for block in self.blocks:
            framed = len(block[0].paths) > 1
            y += (BANNER + 6) * framed
            for statement in block:
                self.tops[statement] = y
                y += _height(statement) + GAP
            y += GAP * framed
        self.height = y + MARGIN - GAP
        self.readers = self._far_readers()
        self.tracks = self._tracks()
        self.left = MARGIN + 24 + TRACK * (max(self.tracks.values(), default=0) + 1)
        self.box = 40 + max((_width(a + b, 12) for x in statements for a, b in _captions(x)), default=0)
        chips = max((_width(_chip_text(x, use), 11) + 20 for x in statements for use in x.uses), default=0)
        headings = max(_width(_short(signature(graph), 120), 12), _width(title, 16), 620)
        self.width = MARGIN + max(self.left + self.box + 48 + chips, MARGIN + headings)

    def _far_readers(self) -> dict[tuple[Statement, bool], list[Statement]]:
        """Readers, by source and by whether they read the previous iteration. The next row gets a straight arrow."""
        readers: dict[tuple[Statement, bool], list[Statement]] = {}
        for statement, row in self.rows.items():
            for source in statement.inputs:
                if self.rows[source] != row - 1:
                    readers.setdefault((source, self.rows[source] >= row), []).append(statement)
        return readers

    def _tracks(self) -> dict[tuple[Statement, bool], int]:
        """Each source has one vertical line. Short ones lie innermost, which avoids most crossings."""
        spans = {}
        for key, readers in self.readers.items():
            rows = [self.rows[key[0]] + 0.2, *(self.rows[x] - 0.2 for x in readers)]
            spans[key] = (min(rows), max(rows))
        tracks: dict[tuple[Statement, bool], int] = {}
        for key, (low, high) in sorted(spans.items(), key=lambda item: item[1][1] - item[1][0]):
            taken = {track for other, track in tracks.items() if spans[other][0] < high and low < spans[other][1]}
            tracks[key] = min(set(range(len(taken) + 1)) - taken)
        return tracks

    def svg(self) -> str:
        size = f'width="{self.width:.0f}" height="{self.height:.0f}" viewBox="0 0 {self.width:.0f} {self.height:.0f}"'
        parts = [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="{FONT}">',
            '<rect width="100%" height="100%" fill="#ffffff"/>',
            _text(MARGIN, 34, self.title, 16, bold=True),
            _text(MARGIN, 56, _short(signature(self.graph), 120), 12, FAINT),
            *self._legend(),
            *self._frames(),
            *self._edges(),
            *(part for statement in self.statements for part in self._statement(statement)),
            "</svg>",
        ]
        return "\n".join(parts) + "\n"

    def _legend(self) -> Iterator[str]:
        x = float(MARGIN)
        for kind in COLOURS:
            yield from _chip(x, 70, kind, kind)
            x += _width(kind, 11) + 30
        yield _line(f"M{x + 4},81 h26", FRAME, dashed=True)
        yield _text(x + 38, 85, "from the layer before", 11, FAINT)

    def _frames(self) -> Iterator[str]:
        for block in self.blocks:
            if (count := len(block[0].paths)) > 1:
                top = self.tops[block[0]] - BANNER
                height = self.tops[block[-1]] + _height(block[-1]) + 12 - top
                yield _rect(MARGIN, top, self.width - 2 * MARGIN, height, (FRAME_FILL, "#c4b5fd"), 10)
                label = f"{_short(block[0].layer)} ×{count}".strip()
                yield _text(self.width - MARGIN - 12, top + 18, label, 13, FRAME, bold=True, end=True)

    def _edges(self) -> Iterator[str]:
        for above, below in zip(self.statements, self.statements[1:], strict=False):
            if above in below.inputs:
                x, y = self.left + 28, self.tops[below]
                yield _line(f"M{x},{self.tops[above] + BOX} V{y - 5}", FAINT)
                yield f'<path d="M{x},{y} l-4,-7 h8 z" fill="{FAINT}"/>'
        for (source, back), readers in self.readers.items():
            track, colour = self.tracks[source, back], FRAME if back else FAINT
            x, start = self.left - 10 - TRACK * (track + 1), self.tops[source] + (34 if back else 29)
            for reader in readers:
                entering = sorted(
                    (key for key in self.readers if reader in self.readers[key]), key=self.tracks.__getitem__
                )
                end = self.tops[reader] + 7 + 18 * (entering.index((source, back)) + 0.5) / len(entering)
                bend = -6 if back else 6
                route = (
                    f"M{self.left},{start} H{x + 6} q-6,0 -6,{bend} V{end - bend} q0,{bend} 6,{bend} H{self.left - 5}"
                )
                yield _line(route, colour, dashed=back)
                yield f'<path d="M{self.left},{end} l-7,-4 v8 z" fill="{colour}"/>'

    def _statement(self, statement: Statement) -> Iterator[str]:
        top, right = self.tops[statement], self.left + self.box
        (name, result), (labels, line) = _captions(statement)
        yield f"<g><title>{_escaped(statement.origin.span.text.strip())}</title>"
        yield _rect(self.left, top, self.box, BOX, COLOURS["activation"], 6, 2 if statement.returned else 1)
        yield _text(self.left + 10, top + 17, name, 12, bold=True)
        yield _text(right - 10, top + 17, result, 11, end=True)
        yield _text(self.left + 10, top + 32, labels, 11, FAINT)
        yield _text(right - 10, top + 32, line, 10, FAINT, end=True)
        for index, use in enumerate(statement.uses):
            y = top + index * (CHIP + 4) + (BOX - CHIP) / 2 * (len(statement.uses) == 1)
            middle, colour = y + CHIP / 2, COLOURS[use.kind][1]
            port = top + BOX * (index + 1) / (len(statement.uses) + 1)
            yield _line(
                f"M{right},{port:.1f} h8 C{right + 18},{port:.1f} {right + 18},{middle} {right + 28},{middle} h8",
                colour,
            )
            tip = f"M{right + 36},{middle} l-7,-4" if use.written else f"M{right},{port:.1f} l7,-4"
            yield f'<path d="{tip} v8 z" fill="{colour}"/>'
            yield from _chip(right + 36, y, _chip_text(statement, use), use.kind)
        yield "</g>"


def _height(statement: Statement) -> int:
    return max(BOX, len(statement.uses) * (CHIP + 4) - 4)


def _within_layer(statement: Statement, path: str) -> str:
    """A path without the part that the frame shows."""
    parts = statement.origin.path.split(".")[: statement.layer.count(".") + 1 if statement.layer else 0]
    return (path + ".").removeprefix(".".join(parts) + ".").removesuffix(".")


def _captions(statement: Statement) -> tuple[tuple[str, str], tuple[str, str]]:
    origin = statement.origin
    name = ": ".join(filter(None, (_within_layer(statement, origin.path), origin.name)))
    name = f"{name} (returned)" if name and statement.returned else name or ("return" if statement.returned else "…")
    return (_short(name), statement.result.type), (_short(" ".join(statement.labels)), _short(str(origin), 32))


def _chip_text(statement: Statement, use: Use) -> str:
    shape = f" {shape_text(use.tensor.shape)}" if use.tensor.shape else ""
    return f"{_short(_within_layer(statement, use.tensor.name))}{shape}{' · cache' * (use.kind == 'cache')}"


def _chip(x: float, y: float, text: str, kind: str) -> Iterator[str]:
    """A cache looks like a stack of pages."""
    width = _width(text, 11) + 16
    if kind == "cache":
        yield _rect(x + 3, y - 2.5, width, CHIP, COLOURS[kind], 4)
    yield _rect(x, y, width, CHIP, COLOURS[kind], 11 if kind == "parameter" else 4)
    yield _text(x + 8, y + 15, text, 11)


def _rect(x: float, y: float, width: float, height: float, colours: tuple[str, str], radius: int, pen: int = 1) -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" rx="{radius}"'
    return f'<rect {place} fill="{colours[0]}" stroke="{colours[1]}" stroke-width="{pen}"/>'


def _line(route: str, colour: str, dashed: bool = False) -> str:
    dashes = ' stroke-dasharray="5 3"' * dashed
    return f'<path d="{route}" fill="none" stroke="{colour}" stroke-width="1.3"{dashes}/>'


def _text(x: float, y: float, text: str, size: int, colour: str = INK, bold: bool = False, end: bool = False) -> str:
    style = ' font-weight="bold"' * bold + ' text-anchor="end"' * end
    return f'<text x="{x:.1f}" y="{y:.1f}" font-size="{size}" fill="{colour}"{style}>{_escaped(text)}</text>'


def _escaped(text: str) -> str:
    """XML has no way to write a control character."""
    return escape("".join(c if c.isprintable() else " " for c in text))


def _short(text: str, most: int = LONGEST) -> str:
    return text if len(text) <= most else f"{text[: most // 3]}…{text[most // 3 + 1 - most :]}"


def _width(text: str, size: int) -> int:
    return round(len(text) * size * LETTER)
