"""How the CPU's threads would share each wave: counted by the runtime's own drivers, with kernels that do no work."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

from lanec.codegen.abi import PANEL
from lanec.codegen.cpu.counting import emit_charges
from lanec.codegen.cpu.toolchain import NATIVE, Toolchain
from lanec.ir.affine import Symbol, bounds, evaluate, leaves, of
from lanec.ir.pipeline import Compiled
from lanec.ir.plan import Launch, StepPlan
from lanec.lanes.backends.cpu.native import Pool, interface, load, refused
from lanec.lanes.model.model import Model
from lanec.weights.recipes import Recipe

from .costs import expected_layout
from .repeats import grouped

TOTALS = ("alone", "work", "elapsed", "rounds", "steals", "looks")


def parallelism(model: Model, compiled: Compiled, recipes: Sequence[Recipe], depth: int) -> dict[str, Any]:
    """Each step's waves. `decode` is counted for the last of `depth` tokens, and for a chunk that ends with it."""
    depth = min(depth, model.options.context)
    counter, chunk, phases = _Counter(model, compiled, recipes), min(model.options.chunk, depth), {}
    for name, step in compiled.plan.steps.items():
        if name != "decode":
            phases[name] = counter.step(step, 1, 0, chunk)
            continue
        phases["decode, one token"] = counter.step(step, 1, depth - 1)
        phases[f"decode, {chunk:,} tokens of a prompt"] = counter.step(step, chunk, depth - chunk)
    return {"threads": model.options.threads, "depth": depth, "phases": phases}


def _ratios(counts: dict[str, Any], total: float) -> dict[str, Any]:
    return {
        "share": counts["elapsed"] / total,
        "repeated": max(0, counts["work"] / counts["alone"] - 1),
        "bound": counts["alone"] / counts["elapsed"],
    }


@cache
def _interface() -> Any:
    interface().cdef((NATIVE / "counting.h").read_text())
    return interface()


class _Counter:
    def __init__(self, model: Model, compiled: Compiled, recipes: Sequence[Recipe]) -> None:
        toolchain, self._ffi = Toolchain.for_host(), _interface()
        runtime = toolchain.counting_runtime()
        self._pools = [Pool(runtime, threads) for threads in (1, model.options.threads)]
        self._library = self._pools[0].library
        self._kernels = load(toolchain.kernels(emit_charges(compiled.codes, compiled.precision)))
        self._layouts = [expected_layout(model, recipe) for recipe in recipes]
        self._formats = {}
        rounding = {name: x.format.rounds_inputs for (name, _), x in zip(self._layouts, recipes, strict=True)}
        for name, rounds in rounding.items():
            real = load(toolchain.format(name))
            self._formats[name] = self._ffi.new("lc_format *", self._library.lc_counting_format(rounds))
            self._formats[name].input_bytes = real.lc_the_format().input_bytes
        matrices = [
            {"format": self._formats[name], "panel_bytes": round(PANEL * recipe.shape[-1] * size)}
            for (name, size), recipe in zip(self._layouts, recipes, strict=True)
        ]
        self._matrices = self._ffi.new("lc_matrix[]", matrices)

    def step(self, step: StepPlan, calls: int, pos: int, length: int = 0) -> dict[str, Any]:
        """Each row count that the step's parameters name is `length`, as far as it can be."""
        symbols = (leaf for x in step.counts for leaf in leaves(x) if isinstance(leaf, Symbol))
        named = {symbol.name: min(length, bounds(of(symbol))[1]) for symbol in symbols}
        rows = [calls, 1, calls, *(max(0, evaluate(count, named)) for count in step.counts)]
        looped = {index for loop in step.loops for index in loop}

        def likeness(index: int) -> object:
            layouts = (self._layouts[number] for launch in step.waves[index] for number, *_ in launch.matrices)
            return index in looped, *((launch.code, launch.domain) for launch in step.waves[index]), *layouts

        waves = []
        for same in grouped(range(len(step.waves)), likeness):
            wave = step.waves[same[0]]
            alone, shared = (self._wave(pool, wave, rows, pos) for pool in self._pools)
            counts = {"alone": alone.work} | {name: getattr(shared, name) for name in dir(shared)}
            runs = len(same) * (calls if same[0] in looped else 1)
            if alone.work:
                waves.append({"wave": same[0], "runs": runs, "labels": [launch.label for launch in wave], **counts})
        totals = {name: sum(wave[name] * wave["runs"] for wave in waves) for name in TOTALS}
        for counted in waves:
            counted |= _ratios(counted, totals["elapsed"] / counted["runs"])
        return {"waves": waves, **totals, **(_ratios(totals, totals["elapsed"]) if waves else {})}

    def _wave(self, pool: Pool, wave: Sequence[Launch], rows: list[int], pos: int) -> Any:
        """Runs a step of just this wave, in which every row takes every branch."""
        new, args, launches = self._ffi.new, list[int](), []
        for launch in wave:
            launches.append({"kernel": launch.code, "domain": launch.domain, "args": len(args)})
            args += launch.args
        tables = {
            "kernels": self._kernels.lc_kernels(),
            "matrices": self._matrices,
            "waves": new("lc_wave[]", [{"end": len(wave), "loop_start": -1}]),
            "launches": new("lc_launch[]", launches),
            "args": new("int64_t[]", args),
            "row_bytes": new("int64_t[]", len(rows)),
        }
        step, counts = new("lc_step *", tables | {"wave_count": 1, "domains": len(rows)}), new("int32_t[]", rows * 2)
        segment = new("lc_segment *", {"counts": counts, "starts": counts + len(rows), "pos": pos})
        io = new("char *[]", [self._ffi.cast("char *", self._library.lc_charged())])
        if self._library.lc_run(pool.handle, step, segment, 1, io):
            raise refused(0)
        return self._library.lc_counted()
