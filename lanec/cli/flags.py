"""The flags that every command has: the arguments of `lanec.compile`, `--set` and `--json`."""

import difflib
import inspect
import json
import os
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from lanec.base.errors import Error, Notice
from lanec.ir.formats import CACHE_FORMATS, QUANTS
from lanec.lanes.lane import Lane
from lanec.lanes.loading import load_model
from lanec.lanes.model.model import Model
from lanec.lanes.model.options import DEFAULT_CHUNK
from lanec.tools.outline import outline
from lanec.weights.checkpoint import KINDS_HINT, overlay, read_json

OTHER_USES = {"embed": "embed", "score": "rerank"}  # by a step that the program has


def text_option(metavar: str, help: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=help)


def count_option(help: str, least: int = 0, *names: str) -> Any:
    return Option(*names, metavar="N", min=least, help=help)


@dataclass(frozen=True)
class Flags:
    program: Annotated[
        str | None,
        Argument(metavar="PROGRAM", help="A .step file or a bundled name. By default, the checkpoint's."),
    ] = None
    weights: Annotated[
        str | None, text_option("W", "A folder, a .safetensors or .gguf file, a Hugging Face id, or `random`.")
    ] = None
    config: Annotated[str | None, text_option("FILE|JSON", "Keys that replace those of the checkpoint's config.")] = (
        None
    )
    settings: Annotated[
        list[str] | None, text_option("KEY=VALUE", "Set one config key, to JSON or else text. Repeatable.", "--set")
    ] = None
    target: Annotated[str, text_option("NAME", "cpu, cuda, wgpu, numpy, or another that `lanec doctor` lists.")] = (
        "auto"
    )
    device: Annotated[int | None, Option(metavar="N", help="The CUDA device's index: 0 by default.")] = None
    context: Annotated[
        int | None, Option(metavar="N", help="The most tokens in a sequence. By default, the config's limit.")
    ] = None
    threads: Annotated[int | None, Option(metavar="N", help="By default, one for each usable core.")] = None
    quant: Annotated[str | None, text_option("FORMAT", f"Convert the matrices: {', '.join(QUANTS)}.")] = None
    cache: Annotated[str | None, text_option("FORMAT", f"Store the KV cache as {', '.join(CACHE_FORMATS)}.")] = None
    precision: Annotated[
        str, text_option("auto|half|full", "Round matmul inputs like their weights, to 16 bits, or not at all.")
    ] = "auto"
    chunk: Annotated[
        int | None, Option(metavar="N", help=f"The most tokens in one forward pass: {DEFAULT_CHUNK} by default.")
    ] = None
    optimize: Annotated[bool, Option(help="Run the optional compiler passes.")] = True
    without: Annotated[
        list[str] | None, text_option("PASS", "Switch a pass off: `lanec explain` lists them. Repeatable.")
    ] = None
    memory: Annotated[str | None, text_option("SIZE", "A budget for the state of all sequences, such as 2GB.")] = None
    prefetch: Annotated[str, text_option("N|auto|off", "Threads that read routed experts ahead.")] = "auto"
    lora_rank: Annotated[int | None, Option(metavar="N", help="Compile branches for adapters up to this rank.")] = None
    chat_template: Annotated[str | None, text_option("FILE", "A Jinja template, in place of the model's own.")] = None
    draft: Annotated[
        str, text_option("auto|on|off|W", "Compile the program's draft step, or give its weights as for --weights.")
    ] = "auto"
    json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False

    def arguments(self) -> dict[str, Any]:
        """The keyword arguments of `lanec.compile`."""
        return {
            **{name: value for name, value in vars(self).items() if name not in ("settings", "json")},
            "config": self._changes(),
            "without": [name for names in self.without or () for name in names.replace(",", " ").split()],
            "prefetch": _readers(self.prefetch),
            "draft": {"auto": None, "on": True, "off": False}.get(self.draft, self.draft),
        }

    def model(self) -> Model:
        if self.weights is None:
            misplaced = self.program is not None and kind_of(self.program) == "weights"
            hint = f"the bare argument is a program, so write `--weights {self.program}`" if misplaced else KINDS_HINT
            raise Error("this command needs `--weights`", hint)
        return self._built(load_model)

    def outline(self) -> Model:
        """A model that needs no weights, for the commands that run nothing."""
        return self._built(outline)

    def refuse_text_as_program(self, flag: str) -> None:
        text = self.program or ""
        if " " in text and not text.endswith(".step") and not os.path.exists(text):
            raise Error(f"there is no program `{text}`", f"the bare argument is a program; give text with `{flag}`")

    def _built(self, load: Callable[..., Model]) -> Model:
        model = load(**self.arguments())
        known = list(model.checkpoint.config)
        for key in (setting.partition("=")[0].partition(".")[0].strip() for setting in self.settings or ()):
            if key not in known and (nearest := difflib.get_close_matches(key, known, n=1, cutoff=0.9)):
                message = f"`--set` adds `{key}`, which the checkpoint's config lacks; did you mean `{nearest[0]}`?"
                warnings.warn(message, Notice, stacklevel=1)
        return model

    def _changes(self) -> dict[str, Any]:
        changes = {} if self.config is None else _read_config(self.config)
        for setting in self.settings or ():
            key, equals, value = setting.partition("=")
            if not equals or not all(key.strip().split(".")):
                raise Error(f"`--set {setting}` is not KEY=VALUE", "for example, `--set num_hidden_layers=2`")
            changes = overlay(changes, {key.strip(): _json_or_text(value.strip())})
        return changes


def kind_of(argument: str) -> str:
    """Whether a bare argument looks like a `program`, `weights` or a `config`."""
    name = argument.lower()
    if name.endswith((".gguf", ".safetensors", ".index.json")) or os.path.isdir(argument):
        return "weights"
    if name.endswith(".json"):
        return "config"
    return "program" if name.endswith(".step") or os.path.isfile(argument) or "/" not in name else "weights"


def decoder(model: Model) -> Lane:
    """A lane for the commands that run `decode`."""
    lane = Lane(model)
    for step, command in OTHER_USES.items():
        if step in lane.steps and "decode" not in lane.steps:
            raise Error("this model is an encoder: its program has no step `decode`", f"use `lanec {command}`")
    return lane


def _read_config(text: str) -> dict[str, Any]:
    text = text.removeprefix("\ufeff")  # as in `--config "$(cat config.json)"`
    if not text.strip():
        raise Error("`--config` is empty", "give a JSON file, or a JSON object")
    if not text.lstrip().startswith("{"):
        path = Path(os.path.expanduser(text))
        return read_json(path / "config.json" if path.is_dir() else path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        hint = "JSON has double quotes, so put single ones round it for the shell; or use `--set key=value`"
        raise Error(f"`--config` is not valid JSON: {error}", hint) from None


def _readers(text: str) -> int | str | None:
    if not re.fullmatch("[0-9]{1,10}|auto|off", text):
        raise Error(f"`--prefetch` cannot be {text!r}", "give a number of threads, `auto`, or `off`")
    return int(text) if text.isdigit() else None if text == "off" else text


def _json_or_text(text: str) -> Any:
    """Python's spellings count too, and capitals: as text, `False` would be true."""
    if text == "None":
        return None
    try:
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    except (ValueError, RecursionError):
        return text


def parse_tokens(text: str) -> list[int]:
    words = text.strip().removeprefix("[").removesuffix("]").replace(",", " ").split()
    for word in words or [text]:
        if not re.fullmatch("[0-9]{1,10}", word):
            raise Error(f"`--tokens` holds `{word}`, which is not a token id", "give whole numbers, such as 1,2,3")
    return [int(word) for word in words]


def with_flags(command: Callable[..., bool | None]) -> Callable[..., None]:
    """Expands a command's `Flags` parameter into its fields for Typer. A command fails by returning false."""
    program, *shared = inspect.signature(Flags).parameters.values()
    _, *own = inspect.signature(command).parameters.values()
    shared = [parameter for parameter in shared if parameter.name not in {mine.name for mine in own}]

    def expanded(**values: Any) -> None:
        flags = Flags(**{parameter.name: values.pop(parameter.name) for parameter in (program, *shared)})
        if command(flags, **values) is False:
            raise typer.Exit(1)

    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (program, *own, *shared)]
    expanded.__name__, expanded.__doc__ = command.__name__, command.__doc__
    expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return expanded
