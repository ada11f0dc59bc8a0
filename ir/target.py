"""What each target can do. Passes ask these records, never a target's name."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace

from lanec.base.errors import Error, Notice, suggest

from .formats import CACHE_FORMATS, FORMATS
from .graph import NUMPY_TYPES, StepGraph
from .ops import PRIMITIVES, Map
from .scalars import SCALARS

ENTRY_POINTS = "lanec.targets"
DTYPES = frozenset(NUMPY_TYPES)
FUSIONS = frozenset({"epilogues", "prologues", "pack", "chains", "strips", "branches"})
WGPU_FUSIONS = FUSIONS - {"branches"}
WGPU_FORMATS = frozenset({"f32", "f16", "bf16", "q8_0", "q4_0"})


@dataclass(frozen=True)
class Target:
    """The defaults describe a target that can run any program."""

    name: str
    backend: str  # `module:class` of its `lanec.lanes.backends.base.Backend`
    ops: frozenset[str] = PRIMITIVES  # the fused ones, `product` and `lookup`, are expanded if absent
    functions: frozenset[str] = frozenset(SCALARS)
    fusions: frozenset[str] = FUSIONS
    dtypes: frozenset[str] = frozenset({"f32", "i32", "bool"})  # a program may also have i64, and a trace f64
    formats: frozenset[str] = frozenset(FORMATS)  # of matrices; others are converted to f32
    cache_formats: frozenset[str] = frozenset(CACHE_FORMATS)
    vector_width: int = 16  # tiles of a matmul's outputs, and of a stage's axis, are multiples of this
    wave_width: int = 16  # the most kernels in a wave
    half_arrays: bool = False  # whether it reads and writes a caller's f16 and bf16 arrays as they are
    on_device: bool = False  # whether it has memory and streams of its own
    tensor_cores: bool = False  # whether it rounds a matmul's inputs to 16 bits where `precision` allows that
    max_elements: int = 2**31 - 1  # in one row of an activation

    def __post_init__(self) -> None:
        for field in ("ops", "functions", "fusions", "dtypes", "formats", "cache_formats"):
            names, known = frozenset(getattr(self, field)), DTYPES if field == "dtypes" else getattr(Target, field)
            if unknown := sorted(map(str, names - known)):
                hint = suggest(unknown[0], known, f"choose from {', '.join(sorted(known))}")
                message = f"the `{self.name}` target lists `{unknown[0]}` among its {field}, which has no effect"
                warnings.warn(f"{message}: {hint}", Notice, stacklevel=3)
            object.__setattr__(self, field, names)

    def check(self, graph: StepGraph) -> None:
        """Refuses a graph that this target cannot run."""
        hint = "write it with other operations, or choose another target"
        for op in (op for outer in graph.ops if outer.output.role != "constant" for op in (outer, *outer.inner)):
            if op.kind not in self.ops or (isinstance(op, Map) and op.fn not in self.functions):
                raise Error(f"the `{self.name}` target cannot run `{op.label}`", hint, op.origin)
            for x in op.inputs if op.effect else (op.output, *op.inputs):
                if x.dtype not in self.dtypes:
                    raise Error(f"the `{self.name}` target has no `{x.dtype}` for `{op.label}`", hint, op.origin)
        for x in (*graph.params, *graph.outputs):
            if x.dtype not in self.dtypes:
                raise Error(f"the `{self.name}` target has no `{x.dtype}` for the step `{graph.name}`", hint, x.origin)


_registry = {
    target.name: target
    for target in (
        Target("cpu", "lanec.lanes.backends.cpu:CpuBackend", dtypes=DTYPES, half_arrays=True),
        Target(
            "cuda",
            "lanec.lanes.backends.cuda.backend:CudaBackend",
            dtypes=DTYPES - {"f64"},
            vector_width=4,
            on_device=True,
            tensor_cores=True,
        ),
        Target("wgpu", "lanec.lanes.backends.wgpu.backend:WgpuBackend", fusions=WGPU_FUSIONS, formats=WGPU_FORMATS),
        Target("numpy", "lanec.lanes.backends.interpreted:InterpretedBackend", dtypes=DTYPES),
    )
}


def register_target(target: Target) -> None:
    _registry[target.name] = target


def target_names() -> list[str]:
    from importlib.metadata import entry_points

    return sorted({*_registry, *entry_points(group=ENTRY_POINTS).names})


def find_target(name: str) -> Target:
    """A registered target, or one that an installed package offers under the `lanec.targets` entry point."""
    if name not in _registry:
        from importlib.metadata import entry_points

        for entry in entry_points(group=ENTRY_POINTS, name=name):
            try:
                target = entry.load()
            except (ImportError, AttributeError) as error:
                message = f"the entry point `{entry.value}` of the `{name}` target does not load: {error}"
                raise Error(message, "update its package") from error
            if not isinstance(target, Target):
                raise Error(f"the entry point `{entry.value}` is not a `lanec.Target`", "update its package")
            _registry[name] = replace(target, name=name)
    if name not in _registry:
        names = target_names()
        raise Error(f"there is no `{name}` target", suggest(name, names, f"the targets are {', '.join(names)}"))
    return _registry[name]
