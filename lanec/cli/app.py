"""The list of commands."""

from typing import Annotated, Any

import typer

from . import (
    bench,
    check,
    diff,
    doctor,
    embed,
    explain,
    graph,
    perplexity,
    profile,
    rerank,
    run,
    serve,
    transcribe,
    verify,
)
from .flags import with_flags
from .output import write

COMMANDS = (
    run.run,
    serve.serve,
    embed.embed,
    rerank.rerank,
    transcribe.transcribe,
    check.check,
    graph.graph,
    explain.explain,
    diff.diff,
    verify.verify,
    bench.bench,
    profile.profile,
    perplexity.perplexity,
    doctor.doctor,
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        write(f"lanec {version('lanec')}\n")
        raise typer.Exit


def _top(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Write what a model does for one token; get an inference engine."""


def commands() -> Any:
    app = typer.Typer(
        callback=_top,
        add_completion=False,
        no_args_is_help=True,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    for command in COMMANDS:
        app.command()(with_flags(command))
    return typer.main.get_command(app)
