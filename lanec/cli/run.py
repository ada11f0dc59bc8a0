"""`lanec run`."""

import contextlib
import sys
from dataclasses import asdict, replace
from time import perf_counter
from typing import Annotated, Any

from typer import Option

from lanec.base.errors import Error
from lanec.base.units import counted
from lanec.lanes.engine.generation import Generation
from lanec.lanes.tasks.images import read_image, vision_program
from lanec.lanes.text.sampling import Sampling
from lanec.tools.chat import Chat, user_messages

from .flags import Flags, count_option, decoder, parse_tokens, text_option
from .inputs import given_text, is_typed
from .output import say, stream, write, write_json

PROMPT_HINT = "give `--prompt TEXT`, `--file PATH` or `--tokens 1,2,3`, or pipe text in"
JSON_FIELDS = ("text", "tokens", "finish", "prompt_tokens", "prefill_seconds", "decode_seconds")
CUT_SHORT = {"length": "stopped at the limit of `-n`", "context": "stopped because the context is full"}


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
    temperature: Annotated[float, Option(metavar="T", help="0 takes the likeliest token.")] = 0.0,
    top_k: Annotated[int, Option(metavar="K", help="Keep the K likeliest tokens; 0 keeps all.")] = 0,
    top_p: Annotated[float, Option(metavar="P", help="Keep the likeliest tokens, up to this probability.")] = 1.0,
    min_p: Annotated[float, Option(metavar="P", help="Drop tokens below this fraction of the likeliest.")] = 0.0,
    repetition_penalty: Annotated[float, Option(metavar="R", help="Above 1, discourages repeats.")] = 1.0,
    seed: Annotated[int | None, Option(metavar="N", help="Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, text_option("TEXT", "Stop before this text. Repeatable.")] = None,
    ignore_end: Annotated[bool, Option("--ignore-end", help="Go on past end tokens.")] = False,
    beams: Annotated[int, count_option("Search with this many beams.", 1)] = 1,
    length_penalty: Annotated[float, Option(metavar="P", help="Higher values make beams prefer long answers.")] = 1.0,
    image: Annotated[list[str] | None, text_option("PATH", "An image that the prompt is about. Repeatable.")] = None,
) -> None:
    """Generate text from a prompt, a pipe or a chat."""
    sampling = Sampling(
        temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, repetition_penalty=repetition_penalty, seed=seed
    )
    options = {"max_tokens": max_tokens, "stop": stop or None, "ignore_end": ignore_end, **asdict(sampling)}
    options |= {"beams": beams, "length_penalty": length_penalty}
    flags.refuse_text_as_program("--prompt")
    sources = [flag for flag, x in (("--prompt", prompt), ("--file", file), ("--tokens", tokens)) if x is not None]
    if len(sources) > 1:
        raise Error(f"both `{sources[0]}` and `{sources[1]}` are given", "give one of them")
    if temperature == 0 and beams == 1 and (top_k or top_p != 1 or min_p):
        say("note: `--top-k`, `--top-p` and `--min-p` change nothing unless `--temperature` is above 0")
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
    if given is None:
        _chat(Chat(lane, system, raw), options)
        return
    if system is not None and image:
        given = [*[{"type": "image"}] * len(image), {"type": "text", "text": given}]
    generation = lane.generate(given if system is None else user_messages(given, system), raw=raw, **options)
    began = perf_counter()
    if flags.json:
        list(generation)
        write_json({name: getattr(generation, name) for name in JSON_FIELDS})
    elif lane.optional_tokenizer is None:
        list(generation)
        write(",".join(map(str, generation.tokens)) + "\n")
    else:
        with generation:
            stream(generation)
    _report(generation, perf_counter() - began)


def _report(generation: Generation, seconds: float) -> None:
    """The rate of new tokens counts all the time after the prompt, printing too."""
    parts = [f"{counted(generation.prompt_tokens, 'prompt token')}", f"{len(generation.tokens):,} new"]
    if generation.prefill_seconds:
        parts[0] += f" at {generation.prompt_tokens / generation.prefill_seconds:,.1f}/s"
    if generation.decode_seconds:
        parts[1] += f" at {generation.decode_steps / (seconds - generation.prefill_seconds):,.1f}/s"
    if generation.finish in CUT_SHORT:
        parts.append(CUT_SHORT[generation.finish])
    say(f"[{'; '.join(parts)}]")


def _chat(chat: Chat, options: dict[str, Any]) -> None:
    say("Type a message. Ctrl-C stops an answer, /clear starts afresh, and Ctrl-D leaves.")
    while (line := _read_line()) is not None:
        if line.strip() == "/clear":
            chat.clear()
        elif line.strip():
            try:
                with chat.answer(line, **options) as generation:
                    began = perf_counter()
                    stream(generation)
                _report(generation, perf_counter() - began)
            except KeyboardInterrupt:
                say("")
            except Error as error:
                say(f"error: {error}")


def _read_line() -> str | None:
    try:
        if not sys.stdout.isatty():  # `input` would put its prompt among the results
            say("> ", end="")
            return input()
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (it gives `input` line editing and history)
        return input("> ")
    except EOFError:
        say("")
        return None
    except UnicodeDecodeError:
        say(f"error: that line is not {sys.stdin.encoding} text\n  = set LANG to match the terminal")
        return ""
