"""The options that `Lane.generate` and `Engine.submit` share, and the task that they ask for."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, fields
from functools import partial
from typing import TYPE_CHECKING, Any, Concatenate, Literal, ParamSpec, TypeVar, cast

from lanec.base.checks import whole
from lanec.base.errors import Error, suggest
from lanec.weights.adapters import Adapter

from ..state.edits import Edits, edit_call
from ..state.sequence import Sequence
from ..text.answer import Answer
from ..text.constraints import constraint_for
from ..text.sampling import Sampling, check_between
from ..text.vocabulary import end_ids
from .beams import MOST_BEAMS, BeamSearch
from .chooser import Chooser, Constraint, LogitsProcessor, new_sampler
from .drafters import LookupDrafter, ModelDrafter
from .program_drafter import ProgramDrafter
from .prompts import Start, checked_calls, ends_with_user, is_chat, prepare_prompt
from .task import NewDrafters, Task
from .text_lane import Picture, Prompt, TextLane

if TYPE_CHECKING:
    from ..text.turn import Turn

MOST_LOGPROBS = 1024
DRAFTERS = ("auto", "lookup", "draft")
Speculate = Literal["auto", "lookup", "draft"] | bool | TextLane | None
Params = ParamSpec("Params")
Owner = TypeVar("Owner")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Options(Sampling):
    """The parameters of `generate` and `submit`. `docs/text.md` describes them."""

    prompt: Prompt
    max_tokens: int | None = None
    _: KW_ONLY
    raw: bool = False
    images: Picture | Iterable[Picture] | None = None
    sequence: Sequence | None = None
    adapter: Adapter | str | os.PathLike[str] | None = None
    edits: Edits | None = None
    calls: Iterable[tuple[str, Any]] = ()
    cache_salt: str | None = None
    new_turn: bool = False
    stop: str | Iterable[str] | None = None
    stop_tokens: Iterable[int] = ()
    min_tokens: int = 0
    ignore_end: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logits_processors: Iterable[LogitsProcessor] | None = None
    json_schema: Mapping[str, Any] | str | None = None
    grammar: str | None = None
    constraint: Constraint | None = None
    tools: list[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    continue_final_message: bool = False
    speculate: Speculate = "auto"
    beams: int = 1
    length_penalty: float = 1.0

    def __post_init__(self) -> None:
        """`new_task` checks them, against a lane."""


SAMPLING = [field.name for field in fields(Sampling)]
NAMES = [field.name for field in fields(Options)]
FOR_CHATS = ("tools", "tool_choice", "reasoning_effort", "chat_template_kwargs", "continue_final_message")
NOT_WITH_BEAMS = ("logprobs", "prompt_logprobs", "json_schema", "grammar", "constraint", "tools")


def with_parameters_of(
    source: Callable[Params, object],
) -> Callable[[Callable[Concatenate[Owner, ...], Result]], Callable[Concatenate[Owner, Params], Result]]:
    """Shows editors, type checkers and `help` what a method's `**options` stand for."""

    def declare(method: Any) -> Any:
        own = inspect.signature(method)
        parameters = [own.parameters["self"], *inspect.signature(source).parameters.values()]
        method.__signature__ = own.replace(parameters=parameters)
        return method

    return declare


def new_task(lane: TextLane, function: str, prompt: Prompt, max_tokens: int | None, given: Mapping[str, Any]) -> Task:
    """Checks a request, and runs nothing. `function` is what the caller called."""
    lane.check_open()
    lane.vocab_size  # noqa: B018  it refuses a program that gives no logits
    for name in given.keys() - NAMES:
        raise Error(f"`{function}` has no option `{name}`", suggest(name, NAMES))
    sampling = Sampling(**{name: value for name, value in given.items() if name in SAMPLING})
    options = Options(prompt, max_tokens, **given)
    _check(lane, options, sampling)

    sequence, tokenizer, turn = options.sequence, lane.optional_tokenizer, _turn(lane, options)
    earlier, calls = sequence.tokens if sequence else [], checked_calls(lane, options.calls)
    begun = bool(sequence and sequence.begun) or any(step == "encode" for step, _ in calls)
    prepared = prepare_prompt(lane, prompt, options.raw, options.images, begun, earlier, turn)
    if (scored := _count("prompt_logprobs", options.prompt_logprobs)) is not None and prepared.source_tokens:
        raise Error("`prompt_logprobs` cannot be given for a prompt that an encoder reads", "leave it out")
    ends = () if options.ignore_end else {*end_ids(lane.config), *(tokenizer.end_tokens if tokenizer else ())}
    limits = max_tokens, options.stop, {*ends, *_stop_tokens(lane, options)}, prepared.source_tokens, options.min_tokens
    answer = Answer(prepared.tokens, len(earlier), lane.context, tokenizer, *limits)
    if scored is not None and (largest := max(answer.prompt[1:], default=0)) >= lane.vocab_size:
        raise Error(f"the prompt holds {largest}, which has no logit to score", f"ids run up to {lane.vocab_size - 1}")
    adapter = None if options.adapter is None else lane.adapter(options.adapter)
    if options.edits is not None:  # a call like any other, so the prefix cache's key covers it
        calls = (edit_call(lane, options.edits, len(earlier)), *calls)
    start = Start(adapter, calls + checked_calls(lane, prepared.calls), options.cache_salt, sequence)
    start.new_turn = options.new_turn or bool(turn and ends_with_user(prompt))
    sampler = new_sampler(lane, sampling, [*earlier, *answer.prompt], tokenizer.size if tokenizer else None)
    processors = _processors(options) + (answer.without_early_end,) * bool(options.min_tokens)
    chooser = Chooser(sampler, processors, _constraint(lane, options, turn), _count("logprobs", options.logprobs))
    task: Task
    if options.beams > 1:
        task = BeamSearch(answer, chooser, start, int(options.beams), options.length_penalty)
    else:
        task = Task(answer, chooser, start, scored, drafters_for(options.speculate, lane))
    task.request.reader = turn.reader() if turn and not turn.is_plain else None
    return task


def named_drafter(flag: str | bool | None) -> Speculate:
    """What `--speculate` or a server's setting stands for. None if it names a draft model's weights."""
    if flag in ("off", False, None):  # YAML reads `off` as false
        return False
    return "auto" if flag is True else cast(Speculate, flag) if flag in DRAFTERS else None


def drafters_for(speculate: object, lane: TextLane) -> NewDrafters:
    """On a GPU, drafts would end the bursts, so only the CPU has them unasked."""
    if isinstance(speculate, TextLane):
        speculate.vocab_size  # noqa: B018  it refuses a program that gives no logits
        return (partial(ModelDrafter, speculate, lane.vocab_size),)
    if not isinstance(speculate, str | bool | None) or speculate not in (*DRAFTERS, True, False, None):
        raise Error(f"`speculate` cannot be {speculate!r}", 'give "auto", "lookup", "draft", a draft lane, or None')
    own = (ProgramDrafter,) if lane.backend.drafts else ()
    if speculate == "draft":
        lane.backend.require_draft()
        return own
    if speculate in ("auto", True):
        return (LookupDrafter, *own) if lane.target == "cpu" else ()
    return (LookupDrafter,) if speculate else ()


def _check(lane: TextLane, options: Options, sampling: Sampling) -> None:
    if options.sequence is not None and getattr(options.sequence, "lane", None) is not lane:
        raise Error("`sequence` must be one of this lane's", "make it with `lane.sequence()`")
    if (salt := options.cache_salt) is not None and not (isinstance(salt, str) and salt):
        found = "empty" if isinstance(salt, str) else type(salt).__name__
        raise Error(f"`cache_salt` cannot be {found}", "give a string that others cannot guess, or leave it out")
    check_between("length_penalty", options.length_penalty, -10, 10)
    if whole("beams", options.beams, 1, MOST_BEAMS) > 1:
        usual = vars(Sampling(seed=sampling.seed))
        refused = [name for name, value in vars(sampling).items() if value != usual[name]]
        refused += [name for name in NOT_WITH_BEAMS if getattr(options, name) is not None]
        refused += ["speculate"] * (options.speculate not in ("auto", True, False, None))
        for name in refused + [name for name in ("stop", "min_tokens") if getattr(options, name)]:
            raise Error(f"beam search cannot be combined with `{name}`", "leave one of them out")


def _count(name: str, count: int | None) -> int | None:
    return None if count is None else whole(name, count, 0, MOST_LOGPROBS)


def _stop_tokens(lane: TextLane, options: Options) -> list[int]:
    if not isinstance(options.stop_tokens, Iterable):
        raise Error(f"`stop_tokens` is {options.stop_tokens!r}", "give a list of token ids")
    return [whole("stop_tokens", token, 0, lane.vocab_size - 1) for token in options.stop_tokens]


def _processors(options: Options) -> tuple[LogitsProcessor, ...]:
    given = () if options.logits_processors is None else options.logits_processors
    processors = tuple(given) if isinstance(given, Iterable) else None
    if processors is None or not all(map(callable, processors)):
        raise Error("`logits_processors` must be a list of functions", "each takes `(ids, logits)`, and returns logits")
    return processors


def _turn(lane: TextLane, options: Options) -> Turn | None:
    chat = is_chat(lane, options.prompt, options.raw)
    asked = [name for name in FOR_CHATS if getattr(options, name) != getattr(Options, name)]
    if asked and (not chat or options.raw):
        hint = "give a string or messages, without `raw`, to a model with a chat template"
        raise Error(f"`{asked[0]}` need{'s' * (asked[0] != 'tools')} a chat", hint)
    if not chat:
        return None
    from ..text.turn import Turn  # it imports jinja2

    guided = options.grammar is not None or options.constraint is not None
    given = {name: getattr(options, name) for name in (*FOR_CHATS, "parallel_tool_calls", "json_schema")}
    return Turn(lane.tokenizer, **given, guided=guided)


def _constraint(lane: TextLane, options: Options, turn: Turn | None) -> Constraint | None:
    schema, grammar, own = options.json_schema, options.grammar, options.constraint
    if sum(rule is not None for rule in (schema, grammar, own)) > 1:
        raise Error("a request takes only one of `json_schema`, `grammar` and `constraint`")
    if turn and turn.callable and (grammar is not None or own is not None):
        raise Error("`tools` cannot be combined with `grammar` or `constraint`", "give one of them")
    if turn and grammar is None and own is None:
        return turn.constraint(lane.vocab_size)
    if schema is not None or grammar is not None:
        return constraint_for(lane.tokenizer, lane.vocab_size, json_schema=schema, grammar=grammar)
    if own is not None and not all(hasattr(own, name) for name in ("mask", "accept", "finished")):
        raise Error(f"`constraint` cannot be {type(own).__name__}", "it needs `mask`, `accept` and `finished`")
    if callable(getattr(own, "finished", None)):
        raise Error("the constraint's `finished` is a method, which always counts as true", "make it a property")
    return own
