"""`lanec lsp`."""

import sys
from typing import Annotated

from typer import Option

from lanec.base.extras import imported

RECURSION_LIMIT = 4000  # the server's lifter has more frames for each level of a program than the compiler's


def lsp(stdio: Annotated[bool, Option("--stdio", hidden=True)] = True) -> None:  # some clients always pass that flag
    """Run the language server for editors, on stdin and stdout."""
    imported("pygls", "lsp", "the language server")
    from lanec.tools.lsp.server import new_server

    sys.setrecursionlimit(RECURSION_LIMIT)
    new_server().start_io()
