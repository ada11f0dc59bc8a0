"""The command line. Each command parses its flags, calls one of `lanec.tools`, and prints."""

import warnings
from collections.abc import Sequence

from lanec.base.errors import Error, Notice

from . import output


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command, and gives its exit status."""
    output.prepare_streams()
    try:
        from .app import commands

        with warnings.catch_warnings():
            warnings.simplefilter("always", Notice)
            warnings.showwarning = output.notice_printer()
            commands().main(arguments, prog_name="lanec")
    except SystemExit as stop:
        return int(stop.code or 0)
    except KeyboardInterrupt:
        return output.INTERRUPTED
    except Error as error:
        output.say(f"error: {error}")
    except MemoryError:
        output.say("error: out of memory\n  = use smaller weights, or lower `--context` or `--chunk`")
    except OSError as error:
        output.say(f"error: {error}")
    return 1
