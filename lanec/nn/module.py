"""A program's steps and weights, as a `torch.nn.Module`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeAlias

import torch

from lanec.base.errors import Error, Notice, suggest
from lanec.ir.batching.positions import BATCHED_STEP, POSITIONED_STEPS
from lanec.ir.training import for_training
from lanec.lanes.loading import Program, load_model
from lanec.lanes.model.model import Model
from lanec.weights.checkpoint import Weights

from .code import Value
from .initial import find_starts
from .layers import Layer, parameter, submodule
from .naming import Naming
from .nesting import Nesting, all_instructions
from .provenance import provenance
from .saving import save_pretrained
from .standard import find_standard
from .steps import Step, lower_step
from .tree import Tree, trained_names

Calls: TypeAlias = Mapping[str, Any] | Sequence[tuple[str, Any]]  # steps' names, each with its arguments


class NotOfTransformers(Error, AttributeError):
    """For a tool that takes the module for one of transformers' models."""


class Module(torch.nn.Module):  # type: ignore[misc]
    """A program that torch can train. `docs/training.md` describes it."""

    def __init__(
        self,
        program: Program = None,
        weights: Weights | None = None,
        config: Mapping[str, Any] | None = None,
        *,
        context: int | None = None,
        chunked: bool = True,
    ) -> None:
        super().__init__()
        weights = "random" if weights is None else weights
        model = load_model(program, weights=weights, config=config, context=context, target="numpy")
        for notice in model.notices(model.job()):
            warnings.warn(notice, Notice, stacklevel=2)
        self._build(model, chunked)
        self.register_state_dict_post_hook(_drop_unstored)
        self.register_load_state_dict_pre_hook(_fill_ties)
        self._provenance = provenance(model, self.state_dict(), self._ties)
        if model.checkpoint.catalogue is None:
            self.reset_parameters()

    def _build(self, model: Model, chunked: bool) -> None:
        naming, lifted = Naming(model), model.lifted.graphs
        batched, as_written, *_ = for_training(lifted, chunked)
        graphs = [graph.step for graph in batched.values()]
        standard = find_standard(graphs, naming)
        writes = {name: {op.output.storage for op in graph.step.ops if op.writes} for name, graph in batched.items()}
        steps = []
        for name, graph in batched.items():
            earlier = (x for x in writes if x not in (POSITIONED_STEPS if name == BATCHED_STEP else [BATCHED_STEP]))
            steps.append(lower_step(graph, naming, standard, set().union(*map(writes.get, earlier))))  # type: ignore[arg-type]
        tree = Tree(naming, standard, dict.fromkeys(x.path for step in steps for x in all_instructions(step.block)))
        nesting = Nesting({naming.module_of(op.origin.layer) for graph in graphs for op in graph.ops}, tree.inert)
        self._steps = {step.name: step._replace(block=nesting.root(step.block, step.sizes)) for step in steps}
        self._ties, self._unstored = naming.ties, naming.unstored
        self._starts = find_starts(as_written, naming)
        tree.build(self, nesting.blocks, trained_names(list(lifted.values()), naming))

    def forward(self, *args: Value, step: str | None = None, before: Calls = ()) -> Any:
        """The logits [B, T, vocab] of tokens [B, T], or the results of another `step`.

        `before` has the arguments of steps to run first on the same sequences, such as an encoder.
        """
        last = self._step(step)
        state: dict[str, Value] = {}
        pairs = before.items() if isinstance(before, Mapping) else before
        calls = [(self._step(name), x if isinstance(x, tuple | list) else [x]) for name, x in pairs]
        for earlier, _ in calls:
            if earlier.name in (POSITIONED_STEPS if last.name == BATCHED_STEP else [BATCHED_STEP]):
                raise Error(f"`{earlier.name}` cannot come before `{last.name}`", "pass all of the tokens at once")
        like = self._like([*args, *[x for _, own in calls for x in own]])
        for earlier, own in calls:
            earlier(self, like, own, state)
        results = last(self, like, args, state)
        return results[0] if len(results) == 1 else tuple(results)

    def _step(self, name: str | None) -> Step:
        if name is None:
            name = next((x for x in (BATCHED_STEP, "encode") if x in self._steps), next(iter(self._steps)))
        if name not in self._steps:
            hint = suggest(str(name), self._steps, f"its steps are {', '.join(self._steps)}")
            raise Error(f"the program has no step `{name}`", hint)
        return self._steps[name]

    def _like(self, args: Sequence[Any]) -> Value:
        """An empty tensor on the arguments' device, of the parameters' type. Without either, the other decides."""
        given, weight = [x for x in args if isinstance(x, torch.Tensor)], next(self.parameters(), None)
        weights = [] if weight is None else [weight]
        dtype = next((x.dtype for x in (*weights, *given) if x.is_floating_point()), None)
        return torch.empty(0, dtype=dtype, device=next((x.device for x in (*given, *weights)), None))

    def reset_parameters(self) -> None:
        """Gives every weight its initial value, as after `to_empty`."""
        with torch.no_grad():
            for start in self._starts:
                parts = [parameter(self, tuple(name.split("."))) for name in start.names]
                if not parts[0].is_meta:
                    start.fill(parts)

    def save_pretrained(self, folder: str | os.PathLike[str], tokenizer: Any = None, chat_template: Any = None) -> None:
        """Writes a checkpoint that lanec runs with no other argument. `docs/shipping.md` describes it."""
        save_pretrained(self.state_dict(keep_vars=True), self._provenance, folder, tokenizer, chat_template)

    def listing(self) -> str:
        """The instructions of each step and of each layer, as text."""
        blocks = [(f"step {name}", step.block) for name, step in self._steps.items()]
        blocks += [(name, x) for name, own in self.named_modules() if isinstance(own, Layer) for x in own._blocks]
        return "\n".join(name + "\n".join(block.lines()) for name, block in blocks)

    def __getattr__(self, name: str) -> Any:
        if name == "prepare_inputs_for_generation":  # the first that PEFT asks of a language model
            hint = "with PEFT, leave `task_type` out, and compute the loss from `model(tokens)`"
            raise NotOfTransformers("this module gives logits, and has no interface of transformers'", hint)
        return super().__getattr__(name)

    def _apply(self, fn: Callable[[Value], Value], recurse: bool = True) -> Self:
        """A move to or from the meta device makes each submodule's parameters anew, which would untie them."""
        tied = [pair for pair in self._ties.items() if len({id(self._found(name)) for name in pair}) == 1]
        super()._apply(fn, recurse)
        self._tie(tied)
        return self

    def _found(self, name: str) -> Value | None:
        try:
            return parameter(self, tuple(name.split(".")))
        except AttributeError:  # the user has replaced a submodule
            return None

    def _tie(self, pairs: Sequence[tuple[str, str]]) -> None:
        for second, first in pairs:
            if (shared := self._found(first)) is not self._found(second):
                *path, own = second.split(".")
                setattr(submodule(self, tuple(path)), own, shared)


def _drop_unstored(module: Module, state: dict[str, Value], prefix: str, metadata: Any) -> None:
    """A checkpoint holds a tied weight once."""
    for name in module._unstored:
        if prefix + module._ties[name] in state and module._found(name) is module._found(module._ties[name]):
            state.pop(prefix + name, None)


def _fill_ties(module: Module, state: dict[str, Value], prefix: str, *others: Any) -> None:
    for pair in module._ties.items():
        for missing, present in (pair, pair[::-1]):
            if prefix + present in state:
                state.setdefault(prefix + missing, state[prefix + present])
