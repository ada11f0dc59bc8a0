"""The flags that every command has: the arguments of `lanec.compile`, `--set` and `--json`."""

import inspect
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from lanec.ir.errors import Error
from lanec.ir.formats import CACHE_FORMATS, FORMATS
from lanec.ir.job import PASSES
from lanec.lanes.loading import load_model
from lanec.lanes.model import Model
from lanec.lanes.options import DEFAULT_READERS
from lanec.lanes.tools.outline import outline
from lanec.lanes.weights.checkpoint import KINDS_HINT, overlay, read_json

Tokens = Annotated[str | None, Option(metavar="1,2,3", help="Token ids.")]


def text_option(metavar: str, help: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=help)


def count_option(help: str, least: int = 0, *names: str) -> Any:
    return Option(*names, metavar="N", min=least, help=help)


@dataclass(frozen=True)
class Flags:
    program: Annotated[
        str | None,
        Argument(metavar="[PROGRAM]", help="A .step file or a bundled name. By default, the one for the model_type."),
    ] = None
    weights: Annotated[
        str | None, text_option("W", "A folder, a .safetensors or .gguf file, a Hugging Face id, or `random`.")
    ] = None
    config: Annotated[str | None, text_option("FILE|JSON", "Laid over the checkpoint's config.")] = None
    settings: Annotated[
        list[str] | None, text_option("KEY=VALUE", "Laid over the config: JSON, else text. Repeatable.", "--set")
    ] = None
    target: Annotated[str, text_option("NAME", "One of the targets that `lanec doctor` lists.")] = "auto"
    context: Annotated[int | None, Option(metavar="N", help="The most positions in a sequence.")] = None
    threads: Annotated[int | None, Option(metavar="N", help="By default, one for each usable core.")] = None
    quant: Annotated[str | None, text_option("FORMAT", f"Convert the matrices: {', '.join(FORMATS)}.")] = None
    cache: Annotated[str | None, text_option("FORMAT", f"Of attention's caches: {', '.join(CACHE_FORMATS)}.")] = None
    chunk: Annotated[int | None, Option(metavar="N", help="The most rows in one pass.")] = None
    optimize: Annotated[bool, Option(help="Run the optional passes.")] = True
    without: Annotated[
        list[str] | None, text_option("PASS", f"Switch a pass off: {', '.join(PASSES)}. Repeatable.")
    ] = None
    memory: Annotated[str | None, text_option("SIZE", "For the state of all sequences, such as 2GB.")] = None
    prefetch: Annotated[str, text_option("N|off", "Threads that read routed experts ahead.")] = str(DEFAULT_READERS)
    lora_rank: Annotated[int | None, Option(metavar="N", help="Compile branches for adapters up to this rank.")] = None
    json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False

    def arguments(self) -> dict[str, Any]:
        """For `lanec.compile`."""
        return {
            **{name: value for name, value in vars(self).items() if name not in ("settings", "json")},
            "config": self._changes(),
            "without": [name for names in self.without or () for name in names.split(",")],
            "prefetch": _readers(self.prefetch),
        }

    def model(self) -> Model:
        if self.weights is None:
            raise Error("this command needs `--weights`", KINDS_HINT)
        return load_model(**self.arguments())

    def outline(self) -> Model:
        """For the commands that run nothing."""
        return outline(**self.arguments())

    def _changes(self) -> dict[str, Any]:
        changes = {} if self.config is None else _read_config(self.config)
        for setting in self.settings or ():
            key, equals, value = setting.partition("=")
            if not equals or not all(key.strip().split(".")):
                raise Error(f"`--set {setting}` is not KEY=VALUE", "for example, `--set num_hidden_layers=2`")
            changes = overlay(changes, {key.strip(): _json_or_text(value)})
        return changes


def _read_config(text: str) -> dict[str, Any]:
    if not text.lstrip().startswith("{"):
        path = Path(text).expanduser()
        return read_json(path / "config.json" if text and path.is_dir() else path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        hint = "JSON has double quotes, so put single ones round it for the shell; or use `--set key=value`"
        raise Error(f"`--config` is not valid JSON: {error}", hint) from None


def _readers(text: str) -> int | None:
    if not re.fullmatch("[0-9]{1,10}|off", text):
        raise Error(f"`--prefetch` cannot be {text!r}", "give a number of threads, or `off`")
    return None if text == "off" else int(text)


def _json_or_text(text: str) -> Any:
    """Python's spellings count too: as text, `False` would be true."""
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except (ValueError, RecursionError):
        return text


def parse_tokens(text: str) -> list[int]:
    words = text.strip().removeprefix("[").removesuffix("]").replace(",", " ").split()
    for word in words or [text]:
        if not re.fullmatch("[0-9]{1,10}", word):
            raise Error(f"`--tokens` holds `{word}`, which is not a token id", "give whole numbers, such as 1,2,3")
    return [int(word) for word in words]


def with_flags(command: Callable[..., bool | None]) -> Callable[..., None]:
    """Spells out a command's first parameter, a `Flags`, for Typer. A command fails by returning false."""
    program, *shared = inspect.signature(Flags).parameters.values()
    _, *own = inspect.signature(command).parameters.values()

    def spelt_out(**values: Any) -> None:
        flags = Flags(**{parameter.name: values.pop(parameter.name) for parameter in (program, *shared)})
        if command(flags, **values) is False:
            raise typer.Exit(1)

    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (program, *own, *shared)]
    spelt_out.__name__, spelt_out.__doc__ = command.__name__, command.__doc__
    spelt_out.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    spelt_out.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return spelt_out
