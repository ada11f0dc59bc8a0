"""Makes any decoder's program embed or rerank, where its checkpoint has a pooling or gives scores.

`decode` loses its head, so that it gives the last hidden state, and programs/pooled_decoder.step adds the step that
takes those states. Texts thus run as prompts do, and no model needs a second program.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lanec.base.errors import Error
from lanec.ir.constants import ingredients
from lanec.ir.graph import StepGraph, reachable
from lanec.ir.ops import Matvec
from lanec.lang.sources import BUNDLED
from lanec.weights.config import overlay

if TYPE_CHECKING:
    from lanec.lang.lifter import Lifted

OPT_IN = "pooled_decoder"  # a user's own program binds it to `true`
HEADLESS = "decode_gives_states"  # among the variables of a program that has lost its head
FROM_STATES = {"embed": "embed_states", "score": "score_states"}


def is_pooled(config: Mapping[str, Any]) -> bool:
    pooling = config.get("pooling")
    return isinstance(pooling, Mapping) and any(pooling.get(key) for key in ("mode", "scores", "other_modules"))


def is_classifier(config: Mapping[str, Any]) -> bool:
    return "ForSequenceClassification" in str(config.get("architectures"))


def with_pooling(lifted: Lifted, config: Mapping[str, Any], context: int, is_bundled: bool) -> Lifted:
    """Any other program is given back as it is."""
    from lanec.lang.lifter import lift

    is_decoder = "decode" in lifted.graphs and "encode" not in lifted.graphs
    if not (is_decoder and is_pooled(config) and (is_bundled or lifted.variables.get(OPT_IN) is True)):
        return lifted
    pooling, decode = config["pooling"], lifted.graphs["decode"]
    if headless := bool(pooling.get("mode") or is_classifier(config)):
        decode = without_head(decode)
    changes = {"pooling.state_width": _result_width(decode)}
    tail = lift(BUNDLED / "pooled_decoder.step", overlay(config, changes), context)
    others = {name: graph for name, graph in lifted.graphs.items() if not (headless and name == "prefill")}
    return replace(
        lifted,
        graphs={**others, "decode": decode, **tail.graphs},
        sources=lifted.sources | tail.sources,
        named=lifted.named | tail.named,
        variables=lifted.variables | {OPT_IN: True, HEADLESS: headless},
    )


def without_head(decode: StepGraph) -> StepGraph:
    """The head is the last matmul with weights that has the result's shape. What it multiplies is the new result."""
    shape = (_result_width(decode),)
    matmuls = (op for op in reversed(decode.ops) if isinstance(op, Matvec) and op.matrix.role == "constant")
    if (head := next((op for op in matmuls if op.output.shape == shape), None)) is None:
        raise Error("`decode` has no head to take the hidden state from", "end it with `head @ x`")
    effects = [op.output for op in decode.ops if op.effect or op.writes]
    kept = set(reachable([head.vector, *effects], ingredients))
    return replace(
        decode,
        declared=tuple(x for x in decode.declared if x in kept),
        ops=tuple(op for op in decode.ops if op.output in kept),
        outputs=(head.vector,),
        bindings={name: x for name, x in decode.bindings.items() if x in kept},
    )


def _result_width(decode: StepGraph) -> int:
    match [x.shape for x in decode.outputs]:
        case [(int(width),)]:
            return width
    raise Error("`decode` must return one vector of logits to embed or rerank", "run other programs with `call`")
