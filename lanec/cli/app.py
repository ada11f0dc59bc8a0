"""The list of commands."""

from typing import Annotated, Any

import typer

from .bench import bench
from .build_cache import cache
from .check import check
from .convert import convert
from .diff import diff
from .doctor import doctor
from .encoders import embed, rerank
from .explain import explain
from .flags import with_flags
from .graph import graph
from .lsp import lsp
from .output import write
from .perplexity import perplexity
from .profile import profile
from .run import run
from .serve import serve
from .transcribe import transcribe
from .verify import verify

RUNNING = (run, serve, embed, rerank, transcribe, convert)
INSPECTING = (check, graph, explain, diff, verify, bench, profile, perplexity, doctor)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        write(f"lanec {version('lanec')}\n")
        raise typer.Exit


Version = Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)]


def _top(version: Version = False) -> None:
    """Write what a model does for one token; get an inference engine."""


def commands() -> Any:
    app = typer.Typer(
        callback=_top,
        add_completion=False,
        no_args_is_help=True,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    for command in (*RUNNING, *INSPECTING):
        app.command()(with_flags(command))
    app.command()(cache)
    app.command()(lsp)
    return typer.main.get_command(app)
