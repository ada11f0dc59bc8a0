"""How each recurrent state would run in training. Nothing here needs torch."""

from __future__ import annotations

from typing import Any

from lanec.ir.training import for_training
from lanec.lanes.model.model import Model

from .repeats import grouped, merged_path, pattern


def training(model: Model) -> list[dict[str, Any]]:
    """The state whose `form` is "loop" takes a step for each token, and `text` says why."""
    steps, _, derived, loops = for_training(model.lifted.graphs)
    texts = {**derived, **{x: f"a loop over the tokens, since {reason}" for x, reason in loops.items()}}
    states = dict.fromkeys(x for graph in steps.values() for x in graph.step.declared if x in texts)
    return [
        {
            "name": merged_path(x.name for x in same),
            "count": len(same),
            "form": "loop" if same[0] in loops else "derived",
            "text": texts[same[0]],
        }
        for same in grouped(states, lambda x: (pattern(x.name), texts[x]))
    ]
