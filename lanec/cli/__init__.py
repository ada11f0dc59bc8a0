"""The command line. Each command parses its flags, calls one of `lanec.tools`, and prints."""

import warnings
from collections.abc import Sequence
from functools import cache

from lanec.base.errors import Error, Notice

from . import output


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command, and gives its exit status."""
    output.prepare_streams()
    try:
        from .app import commands

        say_once = cache(output.say)  # a command may build several lanes, which have the same notices
        with warnings.catch_warnings():
            warnings.simplefilter("always", Notice)
            warnings.showwarning = lambda message, *_, **__: say_once(f"note: {message}")
            commands().main(arguments, prog_name="lanec")
    except SystemExit as stop:
        return int(stop.code or 0)
    except KeyboardInterrupt:
        return output.INTERRUPTED
    except (Error, OSError) as error:
        output.say(f"error: {error}")
    except MemoryError:
        output.say("error: out of memory\n  = use smaller weights, or lower `--context` or `--chunk`")
    return 1
