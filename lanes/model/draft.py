"""When a program is lifted with its draft, and how."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lanec.base.errors import Error
from lanec.ir.drafts import DRAFT_FORM, is_draft
from lanec.ir.target import Target
from lanec.lang.sources import ProgramSource

from .options import Options
from .pooled_decoder import is_pooled

if TYPE_CHECKING:
    from lanec.lang.lifter import Lifted, NewRunner

# Whether to lift the draft; none to do so where it is of use; or the config of the draft's own checkpoint.
Draft = bool | Mapping[str, Any] | None


def drafts_unasked(target: Target, options: Options, config: Mapping[str, Any]) -> bool:
    """Only on the CPU does the engine speculate unasked. Patterns of names would match the draft's values too."""
    return target.name == "cpu" and not (options.capture or options.edit or is_pooled(config))


def lift_with_draft(
    program: ProgramSource, config: Mapping[str, Any], context: int, draft: Draft, *new_runner: NewRunner
) -> Lifted:
    from lanec.ir.passes.draft_code import without_idle_draft_code
    from lanec.lang.lifter import lift

    if is_pooled(config):
        raise Error("this checkpoint is made to embed or rerank, so it has no use for a `draft`", "leave that out")
    lifted = lift(program, config, context, *new_runner, draft=draft if isinstance(draft, Mapping) else {})
    if not any(is_draft(graph.name, graph.params) for graph in lifted.graphs.values()):
        hint = "leave `draft` out; a whole smaller model drafts through `speculate`"
        raise Error(f"`{program.name}` has no step `{DRAFT_FORM}`", hint)
    return replace(lifted, graphs=without_idle_draft_code(lifted.graphs))
