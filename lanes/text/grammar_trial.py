"""A script that compiles the schema or grammar on its standard input, under caps. Only its exit status matters.

llguidance recurses along references and sequences, so a large grammar can overflow the stack, which no process
survives. Others take time or memory that grows with the square of their size.
"""

import resource
import sys
import threading
from contextlib import suppress

MOST_SECONDS = 2  # of CPU time
MOST_BYTES = 1 << 30
STACK_BYTES = 4 << 20  # half of what the thread that compiles it again will usually have


def compile_input(format: str, tokens: int, finished: threading.Event) -> None:
    import llguidance

    with suppress(ValueError):  # the caller will meet the same fault, and report it
        source = llguidance.grammar_from(format, sys.stdin.buffer.read().decode())  # type: ignore[arg-type]
        matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte", n_vocab=max(tokens, 1024)), source, log_level=0)
        if matcher.is_error():  # it may only name a marker that the stand-in for the tokenizer lacks
            llguidance.LLMatcher.validate_grammar(source)
        else:
            matcher.compute_bitmask()
    finished.set()


if __name__ == "__main__":
    caps = {resource.RLIMIT_CORE: 0, resource.RLIMIT_CPU: MOST_SECONDS, resource.RLIMIT_DATA: MOST_BYTES}
    for kind, most in caps.items():
        with suppress(ValueError, OSError):  # a lower cap is in force, or the system has no such cap
            resource.setrlimit(kind, (most, most))
    threading.stack_size(STACK_BYTES)
    finished = threading.Event()
    thread = threading.Thread(target=compile_input, args=(sys.argv[1], int(sys.argv[2]), finished))
    thread.start()
    thread.join()
    sys.exit(not finished.is_set())
