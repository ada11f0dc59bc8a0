"""Kernels, waves and scheduled code as text. It is for people, and equal in every run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ..affine import Dim, Opaque, Symbol, bounds, of, rebuild
from ..graph import shape_text
from .code import Block, Buffer, Code
from .expr import Apply, Choose, Const, Expr, Load, Loop, Nest, Position
from .graph import KernelGraph
from .kernel import Attention, Kernel, Matmul, Stage, Stages, TimeLoop

INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/"}


def kernels_text(step: KernelGraph) -> str:
    graph = step.graph
    codes = dict.fromkeys(step.codes[kernel][0] for wave in step.waves for kernel in wave if step.codes)
    numbers = {code: number for number, code in enumerate(codes)}
    body = _waves(step, numbers) if step.waves else (line for kernel in step.kernels for line in _kernel(kernel))
    results = f"return {', '.join(x.name for x in graph.outputs)}".rstrip()
    lines = _region(f"step {graph.name}({', '.join(map(repr, graph.params))})", [*body, results])
    lines += (line for code, number in numbers.items() for line in _record(f"code {number}: ", code))
    return "\n".join(lines)


def _region(title: str, lines: Iterable[str], comment: object = "") -> list[str]:
    return [f"{title} {{" + f"  # {comment}" * bool(comment), *(f"  {line}" for line in lines), "}"]


def _waves(step: KernelGraph, numbers: dict[Code, int]) -> Iterator[str]:
    def lines(kernel: Kernel) -> list[str]:
        if not step.codes:
            return _kernel(kernel)
        code, arguments = step.codes[kernel]
        names = (f"{x.name} @ {step.offsets[x]}" if x in step.offsets else x.name for x, _ in arguments)
        return [f"code {numbers[code]} over {_rows(kernel)}({', '.join(names)})  # {kernel.origin}"]

    loops = {number: f" in the loop over waves {loop[0]}..{loop[-1]}" for loop in step.loops for number in loop}
    for number, wave in enumerate(step.waves):
        yield from _region(f"wave {number}{loops.get(number, '')}", (line for kernel in wave for line in lines(kernel)))


def _kernel(kernel: Kernel) -> list[str]:
    match kernel:
        case Stages():
            title = "scan in strips" if kernel.strips else "scan" if kernel.scan else "stages"
            body = list(map(_stage, kernel.stages))
        case Matmul():
            title, body = "matmul", list(map(_stage, (*kernel.prologue, *kernel.inputs)))
            chosen = f"[{kernel.ids.out.name}]" if kernel.ids else ""
            for members, epilogue in kernel.sections:
                sums = (f"{x.sums!r} = {x.matrix.name}{chosen} @ {kernel.vector.out.name}" for x in members)
                body += _region("tile", [*sums, *map(_stage, epilogue)])
        case Attention():
            title = f"attention({', '.join(kernel.op.attribute_texts())})"
            parts = {"extent": kernel.extent, "query": kernel.query, "keys": [kernel.keys], "values": [kernel.values]}
            parts |= {"score": kernel.score, "result": [kernel.result]}
            body = [f"{name}: {_stage(stage)}" for name, stages in parts.items() for stage in stages]
        case TimeLoop():
            title, body = "loop", [line for inner in kernel.body for line in _kernel(inner)]
    return _region(f"{title} over {_rows(kernel)}", body, kernel.origin)


def _rows(kernel: Kernel) -> str:
    return f"{kernel.rows} if {kernel.guard.name}" if kernel.guard else str(kernel.rows)


def _stage(stage: Stage) -> str:
    return _Printer([x.name for x in stage.operands]).nest(stage.nest)


def _record(prefix: str, value: object) -> list[str]:
    """Scheduled code is named tuples within each other: numbers go in the title, and blocks in the body."""
    if isinstance(value, Block):
        printer = _Printer([f"b{slot}" for slot in range(len(value.buffers))])
        buffers = (f"b{slot}: {_buffer(buffer)}" for slot, buffer in enumerate(value.buffers))
        return _region(prefix.rstrip(": "), [*buffers, *map(printer.nest, value.nests)])
    numbers, body = list[str](), list[str]()
    for name, field in value._asdict().items():  # type: ignore[attr-defined]
        parts = field if type(field) is tuple else [field]
        if isinstance(field, Load):
            numbers.append(f"{name}={_Printer([f'b{field.slot}'] * (field.slot + 1)).expr(field)}")
        elif all(hasattr(part, "_asdict") for part in parts):
            body += (line for part in parts for line in _record(f"{name}: ", part))
        elif field is not None:
            numbers.append(f"{name}={field}")
    return _region(f"{prefix}{type(value).__name__}({', '.join(numbers)})", body)


def _buffer(buffer: Buffer) -> str:
    space = buffer.space if buffer.space == "local" else f"{buffer.space} {buffer.number}"
    order = f", order={buffer.slab.order}" if buffer.slab else ""
    strips = buffer.slab.strips if buffer.slab else buffer.strips
    return f"{buffer.element}{shape_text(buffer.shape)} = {space}{order}" + f", {strips}" * bool(strips)


class _Printer:
    def __init__(self, names: Sequence[str]) -> None:
        self._names = names  # by slot

    def nest(self, nest: Nest) -> str:
        out, value = self.expr(nest.out), self.expr(nest.value)
        if nest.fn == "check":
            text = f"check {nest.limits[0]} <= {value} <= {nest.limits[1]}"
        elif nest.fn:
            table = f"{self._names[nest.table]}, " * bool(nest.table)
            inner = f" for {self.loop(nest.inner)}" if nest.inner else ""
            text = f"{out} = {nest.fn}({table}{value}{inner})" + " across lanes" * nest.across
        else:
            text = f"{out} = {value}"
        loops = ", ".join(map(self.loop, (*nest.loops, *nest.fills)))
        if nest.blocks:
            loops = f"block in {self.index(nest.blocks[0])}..{self.index(nest.blocks[1] - 1)}, {loops}".rstrip(", ")
        return f"for {loops}: {text}" if loops else text

    def loop(self, loop: Loop) -> str:
        return f"{loop.symbol.name.lstrip('#')} < {self.index(loop.extent)}" + " in order" * loop.serial

    def expr(self, expr: Expr, nested: bool = False) -> str:
        match expr:
            case Const(bits, "f32"):
                return str(np.uint32(bits).view(np.float32))
            case Const(bits, "f64"):
                return str(np.uint64(bits).view(np.float64))
            case Const(bits, dtype):
                return str(bool(bits)).lower() if dtype == "bool" else str(bits)
            case Load(slot, at):
                return self._names[slot] + f"[{', '.join(map(self.index, at))}]" * bool(at)
            case Apply(fn, _, args) if fn not in INFIX:
                return f"{fn}({', '.join(map(self.expr, args))})"
            case Apply(fn, _, args):
                text = f" {INFIX[fn]} ".join(self.expr(arg, nested=True) for arg in args)
            case Position(value):
                text = self.index(value)
            case Choose(test, below, above):
                text = f"{self.expr(below, True)} if {self.index(test)} < 0 else {self.expr(above, True)}"
        return f"({text})" if nested and " " in text else text

    def index(self, index: Dim) -> str:
        def named(leaf: Symbol | Opaque) -> Dim:
            if isinstance(leaf, Symbol):
                return of(leaf._replace(name=leaf.name.lstrip("#")))
            return of(Symbol(f"clamp({self.expr(leaf.value)}, {self.index(leaf.size)})", *bounds(of(leaf))))

        return str(rebuild(index, named))
