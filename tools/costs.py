"""What a plan's launches read and multiply."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lanec.codegen.abi import PANEL
from lanec.codegen.arguments import launches_in
from lanec.ir.affine import Dim, evaluate
from lanec.ir.kernels.kernel import FIXED_DOMAINS, LOGITS_ROWS
from lanec.ir.plan import Launch
from lanec.lanes.backends.base import backend_class
from lanec.lanes.backends.cpu import CpuBackend
from lanec.lanes.backends.cpu.twelve_bits import TwelveBits
from lanec.lanes.lane import Lane
from lanec.lanes.model.model import Model
from lanec.weights.recipes import Recipe


def macs(launch: Launch) -> int:
    """The multiply-adds of one row's matmuls with weights."""
    return sum(count for _, _, count in launch.matrices)


def expected_layout(model: Model, recipe: Recipe) -> tuple[str, float]:
    """A matrix's layout and the bytes of each weight, without reading it: as if it had few escapes."""
    shrinker = TwelveBits.unless_off(model) if issubclass(backend_class(model.target), CpuBackend) else None
    if shrinker and shrinker.takes(recipe.format, inputs := recipe.shape[-1]):
        return shrinker.name, shrinker.panel_bytes(inputs) / (PANEL * inputs)
    return recipe.format.name, recipe.format.size / recipe.format.block


def weight_bytes(launch: Launch, sizes: Sequence[float], rows: int = 1) -> int:
    """The weights that a launch reads: a matrix once, and of a stack what the rows choose, if evenly spread."""
    total = 0.0
    for number, fraction, count in launch.matrices:
        if count:
            total += sizes[number] * round(count / fraction) * (1 - (1 - min(fraction, 1)) ** rows)
    return round(total)


def runs_for_each_token(launch: Launch, step: str) -> bool:
    """Whether a launch runs for each token of a prompt, and not once for it."""
    if step == "prefill":
        return launch.domain >= len(FIXED_DOMAINS)
    return launch.domain != FIXED_DOMAINS.index(LOGITS_ROWS)


class Costs(NamedTuple):
    steps: dict[str, list[Launch]]
    formats: list[str]  # of each matrix
    sizes: list[float]  # the bytes that each of its weights takes
    counts: dict[str, tuple[Dim, ...]]  # the rows of each step's domains, after the fixed ones

    @staticmethod
    def of(lane: Lane) -> Costs | None:
        """A lane's costs; none where the back end keeps no `build`, with a plan and its packed matrices."""
        build: Any = getattr(lane.backend, "build", None)
        if build is None:
            return None
        steps = {name: list(launches_in([step])) for name, step in build.plan.steps.items()}
        counts = {name: step.counts for name, step in build.plan.steps.items()}
        return Costs(steps, [x.format for x in build.matrices], [x.bytes_per_weight for x in build.matrices], counts)

    def rows(self, step: str, launch: Launch, counts: Mapping[str, int]) -> int:
        """The rows that a launch runs over in one call, of a step other than `decode`."""
        own = launch.domain - len(FIXED_DOMAINS)
        return 1 if own < 0 else max(0, evaluate(self.counts[step][own], counts))

    @property
    def prefill_step(self) -> str:
        return "prefill" if "prefill" in self.steps else "decode"

    @property
    def bytes_per_token(self) -> int:
        return sum(weight_bytes(launch, self.sizes) for launch in self.steps["decode"])

    @property
    def macs_per_token(self) -> int:
        step = self.prefill_step
        return sum(macs(launch) for launch in self.steps[step] if runs_for_each_token(launch, step))
