"""`lanec serve`."""

from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec
from typing import Annotated

from typer import Option

from lanec.base.errors import Error
from lanec.base.extras import install_hint
from lanec.lanes.lane import Lane

from .flags import Flags, count_option, text_option
from .output import say, write_json

NEEDED = ("llguidance", "prometheus_client", "pydantic", "python_multipart", "starlette", "uvicorn")


def serve(
    flags: Flags,
    weights: Annotated[
        list[str] | None,
        text_option("W", "A folder, a .safetensors or .gguf file, or a Hugging Face id. Repeat it for several models."),
    ] = None,
    host: Annotated[str, text_option("ADDRESS", "0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="P", min=0, max=65535, help="0 takes any free port.")] = 8000,
    name: Annotated[
        list[str] | None, text_option("TEXT", "Each model's name for clients, in order. By default, `--weights`.")
    ] = None,
    api_key: Annotated[
        str | None, Option(metavar="KEY", envvar="LANEC_API_KEY", help="Clients must send it as a bearer token.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, text_option("NAME", "Another name by which clients reach this server. Repeatable.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, text_option("URL", "Let pages from this origin send requests. Repeatable.")
    ] = None,
    cors: Annotated[bool, Option("--cors", help="Send CORS headers to the pages that may send requests.")] = False,
    access_log: Annotated[bool, Option("--access-log", help="Write a line to stderr for each request.")] = False,
    truncate: Annotated[bool, Option("--truncate", help="Cut texts that are too long to embed or rerank.")] = False,
    adapter: Annotated[
        list[str] | None, text_option("NAME=FOLDER", "Offer a LoRA adapter as a model. Repeatable.")
    ] = None,
    max_batch: Annotated[int, count_option("The most requests that run at once.", 1)] = 32,
    max_queue: Annotated[int, count_option("The most requests that wait; the next gets a 429.", 1)] = 1024,
    max_body: Annotated[int, count_option("The most bytes in a request; a larger one gets a 413.", 1)] = 4 << 20,
    prefix_cache: Annotated[bool, Option(help="Reuse the state of earlier prompts.")] = True,
    speculate: Annotated[
        str, text_option("auto|off|lookup|draft|W", "Speculative decoding: where it pays, never, or by one drafter.")
    ] = "auto",
    drain: Annotated[
        int, Option(metavar="SECONDS", min=0, max=86400, help="After SIGTERM, how long requests may go on.")
    ] = 25,
) -> None:
    """Serve one model or several through OpenAI's API, over HTTP."""
    if missing := [module for module in NEEDED if find_spec(module) is None]:
        raise Error(f"`lanec serve` needs {', '.join(missing)}", install_hint("serve"))
    from lanec.lanes.serving import process
    from lanec.lanes.serving.settings import Settings
    from lanec.lanes.serving.sharing import further_model

    flags, rest = (replace(flags, weights=weights[0]), weights[1:]) if weights else (flags, [])
    settings = Settings(name, _named(adapter or []), api_key, max_body, max_batch, max_queue, prefix_cache, speculate)
    settings = replace(settings, cors=cors, access_log=access_log, truncate=truncate)
    with process.bind(host, port) as bound:
        hosts = [*(allow_host or ()), *process.names_of(host, bound)]
        settings = replace(settings, allow_hosts=hosts, allow_origins=allow_origin or ())
        settings.access()  # a mistake is reported before the model is loaded
        settings.names(1 + len(rest))
        models = [flags.model(), *(further_model(flags.arguments(), one) for one in rest)]
        app = settings.app(*map(Lane, models))
        url = process.url_of(bound)

        def announce() -> None:
            say(f"serving {', '.join(app.cards)} at {url}/v1")
            if flags.json:
                write_json({"url": url, "model": app.name, "models": list(app.cards)})

        with closing(app):
            process.run(app, bound, drain, announce)


def _named(adapters: list[str]) -> dict[str, str]:
    folders: dict[str, str] = {}
    for given in adapters:
        name, _, folder = given.partition("=")
        if not name or not folder:
            raise Error(f"`--adapter {given}` is not NAME=FOLDER", "for example, `--adapter legal=./legal-lora`")
        if name in folders:
            raise Error(f"two adapters are named `{name}`", "rename one of them")
        folders[name] = folder
    return folders
