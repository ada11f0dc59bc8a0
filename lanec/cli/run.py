"""`lanec run`."""

from dataclasses import replace
from time import perf_counter
from typing import Annotated, Any

from typer import Option

from lanec.base.errors import Error
from lanec.base.json_values import parse_object
from lanec.lanes.engine.options import named_drafter
from lanec.lanes.lane import draft_lane
from lanec.lanes.tasks.images import read_image, vision_program
from lanec.lanes.text.reasoning.effort import check_effort
from lanec.lanes.text.sampling import Sampling
from lanec.tools.chat import Chat, user_messages

from .chat import converse, report, show_answer
from .flags import Flags, count_option, decoder, parse_tokens, text_option
from .inputs import given_text, is_typed
from .output import say, write, write_json

PROMPT_HINT = "give `--prompt TEXT`, `--file PATH` or `--tokens 1,2,3`, or pipe text in"
JSON_FIELDS = ("text", "reasoning", "tokens", "finish", "prompt_tokens", "prefill_seconds", "decode_seconds")


def run(
    flags: Flags,
    prompt: Annotated[
        str | None, text_option("TEXT", "With no prompt, a pipe is read or a chat starts.", "--prompt", "-p")
    ] = None,
    file: Annotated[str | None, text_option("PATH", "A file that holds the prompt.", "--file", "-f")] = None,
    tokens: Annotated[str | None, text_option("1,2,3", "Token ids, in place of a prompt.")] = None,
    raw: Annotated[bool, Option("--raw", help="Leave out the chat template.")] = False,
    system: Annotated[str | None, text_option("TEXT", "A system message, for the chat template.")] = None,
    max_tokens: Annotated[int, count_option("The most new tokens.", 0, "-n", "--max-tokens")] = 512,
    temperature: Annotated[float | None, Option(metavar="T", help="0 takes the likeliest token.")] = None,
    top_k: Annotated[int | None, Option(metavar="K", help="Keep the K likeliest tokens; 0 keeps all.")] = None,
    top_p: Annotated[float | None, Option(metavar="P", help="Keep the likeliest, up to this probability.")] = None,
    min_p: Annotated[float | None, Option(metavar="P", help="Drop tokens below this share of the likeliest.")] = None,
    repetition_penalty: Annotated[float | None, Option(metavar="R", help="Above 1, discourages repeats.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, text_option("TEXT", "Stop before this text. Repeatable.")] = None,
    ignore_end: Annotated[bool, Option("--ignore-end", help="Go on past end tokens.")] = False,
    beams: Annotated[int, count_option("Search with this many beams.", 1)] = 1,
    length_penalty: Annotated[float, Option(metavar="P", help="Higher values make beams prefer long answers.")] = 1.0,
    image: Annotated[list[str] | None, text_option("PATH", "An image that the prompt is about. Repeatable.")] = None,
    reasoning_effort: Annotated[str | None, text_option("LEVEL", "none, low, medium or high.")] = None,
    chat_template_kwargs: Annotated[str | None, text_option("JSON", "More variables for the chat template.")] = None,
    speculate: Annotated[
        str, text_option("auto|off|lookup|draft|W", "Speculative decoding, which changes no token. W is a model.")
    ] = "auto",
) -> None:
    """Generate text from a prompt, a pipe or a chat."""
    settings: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    settings |= {"repetition_penalty": repetition_penalty, "seed": seed}
    settings = {name: value for name, value in settings.items() if value is not None}
    Sampling(**settings)  # a mistake is reported before the model is loaded
    check_effort(reasoning_effort)
    templating = {"reasoning_effort": reasoning_effort, "chat_template_kwargs": _variables(chat_template_kwargs)}
    options = {"max_tokens": max_tokens, "stop": stop or None, "ignore_end": ignore_end, **settings}
    options |= {"beams": beams, "length_penalty": length_penalty}
    flags.refuse_text_as_program("--prompt")
    sources = [flag for flag, x in (("--prompt", prompt), ("--file", file), ("--tokens", tokens)) if x is not None]
    if len(sources) > 1:
        raise Error(f"both `{sources[0]}` and `{sources[1]}` are given", "give one of them")
    if system is not None and (raw or tokens is not None):
        raise Error("`--system` needs the chat template, which `--raw` and `--tokens` leave out", "drop one of them")
    given: Any = prompt if tokens is None else parse_tokens(tokens)
    model = flags.model()
    if given is None and not is_typed(file):
        given = given_text(file, "prompt", PROMPT_HINT)
    if given is None and flags.json:
        raise Error("`--json` needs a prompt: a chat has no single result", PROMPT_HINT)
    if given is None and image:
        raise Error("`--image` needs a prompt: a chat takes no images", PROMPT_HINT)
    options["images"] = [read_image(path) for path in image] if image else None
    lane = decoder(replace(model, program=vision_program(model.program)) if image else model)
    options["speculate"] = draft_lane(lane, speculate) if (named := named_drafter(speculate)) is None else named
    if given is None and beams == 1:
        options = lane.recommended_sampling | options
    if not options.get("temperature") and beams == 1 and (top_k or top_p not in (None, 1) or min_p):
        say("note: `--top-k`, `--top-p` and `--min-p` change nothing unless `--temperature` is above 0")
    if given is None:
        converse(Chat(lane, system, raw, **templating), options)
        return
    if system is not None and image:
        given = [*[{"type": "image"}] * len(image), {"type": "text", "text": given}]
    given = given if system is None else user_messages(given, system)
    generation = lane.generate(given, raw=raw, **templating, **options)
    began = perf_counter()
    if flags.json:
        list(generation)
        write_json({name: getattr(generation, name) for name in JSON_FIELDS})
    elif lane.optional_tokenizer is None:
        list(generation)
        write(",".join(map(str, generation.tokens)) + "\n")
    else:
        with generation:
            show_answer(generation.with_reasoning())
    report(generation, perf_counter() - began)


def _variables(text: str | None) -> Any:
    return None if text is None else parse_object(text, "`--chat-template-kwargs`")
