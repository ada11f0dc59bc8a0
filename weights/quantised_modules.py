"""Presents the tensors of each module that MXFP4, NVFP4, FP8, AWQ or GPTQ has quantised as the one weight."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from math import prod

import numpy as np

from lanec.base.errors import Error
from lanec.ir.graph import shape_text

from .coded import ByRows, Coded, Parts, nibbles_of, paired
from .quantisation_config import WAY_OUT, Quantisation
from .source import Elements, Source
from .views import Transposed

# What each part of a quantised tensor may be called, where `{name}` is `{module}.weight`, or a stack's own name.
ROLES = {
    "codes": ("{module}.qweight", "{name}_packed", "{name}_blocks", "{name}"),
    "scales": ("{name}_scale_inv", "{name}_scale", "{name}_scales", "{module}.scales", "{module}.scale"),
    "zeros": ("{module}.qzeros", "{name}_zero_point"),
    "groups": ("{module}.g_idx", "{name}_g_idx"),
    "shape": ("{name}_shape",),
    "factor": ("{name}_scale_2",),
    "divisor": ("{name}_global_scale",),
}
# These would round activations, which lanec keeps finer.
ACTIVATIONS = ("input_scale", "input_global_scale", "input_zero_point", "input_scale_ub", "activation_scale")
FLOAT8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
CODE_TYPES = (*FLOAT8, "int8", "uint8", "int32")
SCALE_TYPES = ("float16", "bfloat16", "float32", "float8_e4m3fn", "e8m0")
AWQ_ORDER = {4: [0, 4, 1, 5, 2, 6, 3, 7], 8: [0, 2, 1, 3]}  # where in its word each output lies

Module = dict[str, Elements]  # by role


def find_modules(tensors: Mapping[str, Source]) -> dict[str, Module]:
    """By the name of the weight. Nothing is read."""
    modules = {}
    for stored, source in tensors.items():
        if isinstance(source, Elements) and source.element in CODE_TYPES and len(source.shape) > 1:
            name = stored.removesuffix("_packed").removesuffix("_blocks").replace(".qweight", ".weight")
            names = {"name": name, "module": name.removesuffix(".weight")}
            found = {role: [tensors.get(x.format(**names)) for x in patterns] for role, patterns in ROLES.items()}
            module = {role: x for role, each in found.items() for x in each[::-1] if isinstance(x, Elements)}
            needs_scale = stored.endswith(".weight") and source.element in FLOAT8
            if module.get("codes") is source and ("scales" in module or needs_scale):
                modules[name] = module
    return modules


class Dequantised(Mapping[str, Source]):
    """The stored tensors, with each module's as one. A module is checked only once it is asked for."""

    def __init__(self, tensors: Mapping[str, Source], modules: Mapping[str, Module], settings: Quantisation) -> None:
        self._tensors, self._modules, self._settings = tensors, modules, settings
        parts = {part.key for module in modules.values() for part in module.values()}
        self._names = dict.fromkeys([*(name for name in tensors if name not in parts), *modules])
        self._made: dict[str, Source] = {}

    def __getitem__(self, name: str) -> Source:
        if name not in self._modules:
            return self._tensors[name]
        if name not in self._made:
            self._made[name] = _Reader(name, self._modules[name], self._settings).source(self._beside(name))
        return self._made[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def _beside(self, name: str) -> list[Source]:
        """What needs no reading. AutoGPTQ gives a module that had no bias one of zeros."""
        prefix = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
        found = [self._tensors[prefix + ending] for ending in ACTIVATIONS if prefix + ending in self._tensors]
        bias = self._tensors.get(prefix + "bias") if self._settings.method == "gptq" else None
        return [*found, bias] if bias and not bias.values().any() else found


class _Reader:
    def __init__(self, name: str, module: Module, settings: Quantisation) -> None:
        self.name, self.module, self.settings, self.codes = name, module, settings, module["codes"]
        if "scales" not in module:
            raise self.fault("it has no scale")
        self.scales = module["scales"]
        self.scale_type = "e8m0" if self.scales.element in ("uint8", "float8_e8m0fnu") else self.scales.element
        if self.scale_type not in SCALE_TYPES or not all(prod(part.shape) for part in module.values()):
            raise self.misfit("scales")

    def source(self, beside: list[Source]) -> Source:
        by_outputs = self.codes.key.endswith(".qweight")
        if by_outputs != (self.settings.method in ("gptq", "awq")):
            raise self.fault(f"the `quant_method` {self.settings.method} does not store a `{self.codes.key}`")
        shape, parts = self._by_outputs() if by_outputs else self._by_rows()
        if parts.kind.startswith("uint") and self.settings.needs_zeros and "zeros" not in self.module:
            raise self.fault("it is not symmetric, and has no zero points")
        if (parts.kind, self.scale_type) == ("e2m1", "float8_e4m3fn") and not parts.factors:
            raise self.fault("it lacks NVFP4's overall scale")
        groups = sorted(self.settings.row_groups), sorted(self.settings.column_groups)
        key = f"{self.settings.method}({self.codes.key}, {self.settings.zeros_less_one}, {groups})"
        coded = Coded(key, shape, parts, [*self.module.values(), *beside])
        # transformers declares these stacks as [experts, inputs, outputs], and its MXFP4 form is the other way round.
        return Transposed(coded) if self.codes.key.endswith("_blocks") and len(shape) == 3 else coded

    def fault(self, cause: str) -> Error:
        return Error(f"cannot read the quantised `{self.name}`: {cause}", WAY_OUT)

    def misfit(self, role: str) -> Error:
        described = (f"`{x.key}` is {x.element}{shape_text(x.shape)}" for x in (self.module[role], self.codes))
        return self.fault(
            ", and ".join(dict.fromkeys(described)) + ", which the `quantization_config` does not explain"
        )

    def _by_outputs(self) -> tuple[tuple[int, ...], Parts]:
        """GPTQ packs words along the inputs of [inputs, outputs], and AWQ along the outputs."""
        codes, zeros, awq = self.codes, self.module.get("zeros"), self.settings.method == "awq"
        if codes.element != "int32" or len(codes.shape) != 2 or len(self.scales.shape) != 2:
            raise self.misfit("scales")
        if self.module.keys() & {"factor", "divisor"} or (zeros is None and not awq):
            raise self.fault("it has not the tensors that its `quant_method` stores")
        count, outputs = self.scales.shape
        words = codes.shape[1] if awq or zeros is None else zeros.shape[-1:][0] if zeros.shape else 0
        bits = 32 * words // outputs if 32 * words % outputs == 0 else 0
        if bits not in AWQ_ORDER or (not awq and codes.shape[1] != outputs):
            raise self.misfit("scales")
        if zeros and (zeros.element, zeros.shape) != ("int32", (count, words)):
            raise self.misfit("zeros")
        inputs = codes.shape[0] * (1 if awq else 32 // bits)

        def unpacked(packed: np.ndarray, first: int, last: int) -> np.ndarray:
            """[n, words] to [last - first, n]."""
            each = 32 // bits
            data = np.ascontiguousarray(packed[:, first // each : -(-last // each)]).view(np.uint8)
            levels = (nibbles_of(data) if bits == 4 else data).T
            places = np.arange(first, last) - first // each * each
            return levels[places // each * each + np.take(AWQ_ORDER[bits], places % each) if awq else places]

        def read_codes(first: int, last: int) -> np.ndarray:
            if not awq:
                return np.ascontiguousarray(codes.whole()[:, first:last].T).view(np.uint8)
            levels = unpacked(codes.whole(), first, last)
            return paired(np.pad(levels, [(0, 0), (0, inputs % 2)])) if bits == 4 else levels

        def read_zeros(first: int, last: int) -> np.ndarray:
            assert zeros is not None
            ones = (2**32 - 1) // (2**bits - 1) * self.settings.zeros_less_one  # taken from whole words, with borrows
            return unpacked(zeros.whole().view(np.uint32) + np.uint32(ones), first, last)

        centred = zeros is None or (bits == 8 and (read_zeros(0, outputs) == 128).all())
        parts = Parts(
            f"uint{bits}",
            read_codes,
            self.scale_type,
            lambda first, last: self._scale_values(self.scales.whole()[:, first:last].T),
            self._groups(inputs, count),
            None if centred else read_zeros,
        )
        return (outputs, inputs), parts

    def _by_rows(self) -> tuple[tuple[int, ...], Parts]:
        kind, shape = self._kind_and_shape()
        *stack, rows, inputs = shape
        grid = self._grid(shape)
        width = prod(self.codes.shape[len(shape) - 1 :])
        height = self._span(rows, grid[1], self.settings.row_groups)

        def by_grid(table: ByRows) -> ByRows:
            def read(first: int, last: int) -> np.ndarray:
                matrix, row = np.divmod(np.arange(first, last), rows)
                lines = matrix % grid[0] * grid[1] + row // height
                return table(lines.min(), lines.max() + 1)[lines - lines.min()]

            return read

        def read_codes(first: int, last: int) -> np.ndarray:
            data = self.codes.lines(first, last, width).view(np.uint8)
            if self.codes.element == "int32":  # its last word may be padded
                return data[:, : inputs if kind == "uint8" else -(-inputs // 2)]
            return data ^ 0x80 if kind == "uint8" else data

        zeros = self._zeros(kind, grid)
        parts = Parts(
            kind,
            read_codes,
            self.scale_type,
            by_grid(lambda first, last: self._scale_values(self.scales.lines(first, last, grid[2]))),
            self._groups(inputs, grid[2], *{"e2m1": (16, 32)}.get(kind, (32,) * (self.scale_type == "e8m0"))),
            None if zeros is None else by_grid(zeros),
            self._factors(prod(stack), rows),
        )
        return shape, parts

    def _kind_and_shape(self) -> tuple[str, tuple[int, ...]]:
        element, shape = self.codes.element, self.codes.shape
        if self.codes.key.endswith("_blocks"):
            shape = (*shape[:-2], prod(shape[-2:]))
        if len(shape) not in (2, 3):
            raise self.misfit("codes")
        if element in FLOAT8:
            return element, shape
        if element == "uint8" or (element == "int8" and self.settings.method == "fp8"):
            return "e2m1", (*shape[:-1], 2 * shape[-1])
        if self.settings.method != "compressed-tensors":
            raise self.misfit("codes")
        if element == "int8":
            return "uint8", shape
        if "shape" not in self.module or self.module["shape"].shape != (len(shape),):
            raise self.fault(f"`{self.name}_shape` does not give its shape")
        *rows, inputs = map(int, self.module["shape"].values())
        fitting = [bits for bits in (4, 8) if (*rows, -(-inputs * bits // 32)) == shape]
        if len(fitting) != 1:
            raise self.misfit("shape")
        return f"uint{fitting[0]}", (*rows, inputs)

    def _grid(self, shape: tuple[int, ...]) -> tuple[int, int, int]:
        """How many scales there are along the stack, the rows and the columns."""
        given, stack = self.scales.shape, shape[:-2]
        if len(given) == len(shape) + 2 and given[-3] == given[-1] == 1:  # Model Optimizer keeps a block's own axes
            given = (*given[:-3], given[-2])
        if prod(given) == 1:
            return 1, 1, 1
        if given in (stack, shape[:-1]) or (len(given) == len(shape) and given[:-2] == stack):
            rows, columns, *_ = (*given[len(stack) :], 1, 1)
            return prod(stack), rows, columns
        raise self.misfit("scales")

    def _span(self, size: int, count: int, sizes: frozenset[int]) -> int:
        """How many of `size` rows or columns share each of `count` scales. The last may have fewer."""
        if count in (1, size):
            return size // count
        fitting = {span for span in sizes if -(-size // span) == count}
        if len(fitting) != 1 and (size % count or size // count not in fitting):
            raise self.misfit("scales")
        return fitting.pop() if len(fitting) == 1 else size // count

    def _groups(self, inputs: int, count: int, *usual: int) -> np.ndarray:
        if listed := self.module.get("groups"):
            groups = listed.values()
            if listed.shape != (inputs,) or listed.format != "i32" or not -1 <= groups.min() <= groups.max() < count:
                raise self.misfit("groups")
            if groups.min() >= 0:  # compressed-tensors leaves -1 where it did not reorder
                return groups
        span = self._span(inputs, count, self.settings.column_groups | set(usual))
        return np.arange(inputs, dtype=np.int32) // span

    def _scale_values(self, stored: np.ndarray) -> np.ndarray:
        if self.scale_type != "e8m0":
            return stored.astype(np.float32, order="C")
        with np.errstate(over="ignore"):  # 255 stands for NaN
            return np.ldexp(np.float32(1), np.ascontiguousarray(stored).view(np.uint8).astype(np.int32) - 127)

    def _zeros(self, kind: str, grid: tuple[int, int, int]) -> ByRows | None:
        """compressed-tensors' are signed, or else packed like the codes, but along the rows."""
        if (zeros := self.module.get("zeros")) is None:
            return None
        bits, (stack, rows, columns) = 4 if kind == "uint4" else 8, grid
        packed = zeros.element == "int32" and prod(zeros.shape) == stack * -(-rows * bits // 32) * columns
        if not packed and not zeros.values().any():
            return None
        if not kind.startswith("uint") or not (packed or (zeros.element, zeros.shape) == ("int8", self.scales.shape)):
            raise self.misfit("zeros")

        def read(first: int, last: int) -> np.ndarray:
            if not packed:
                return zeros.lines(first, last, columns).view(np.uint8) + np.uint8(1 << bits - 1)
            data = np.ascontiguousarray(zeros.whole().reshape(stack, -1, columns).swapaxes(1, 2)).view(np.uint8)
            levels = (nibbles_of(data) if bits == 4 else data).reshape(stack, columns, -1)[..., :rows]
            return levels.swapaxes(1, 2).reshape(-1, columns)[first:last]

        return read

    def _factors(self, stack: int, rows: int) -> ByRows | None:
        if not (roles := self.module.keys() & {"factor", "divisor"}):
            return None
        role = min(roles)
        factors = self.module[role].values().astype(np.float32).reshape(-1)
        if len(roles) > 1 or len(factors) not in (1, stack) or not np.isfinite(factors).all() or not factors.all():
            raise self.misfit(role)
        factors = np.broadcast_to(1 / factors if role == "divisor" else factors, stack)
        return lambda first, last: factors[np.arange(first, last) // rows]
