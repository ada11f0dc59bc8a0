"""A script that compiles the schema or grammar on its standard input, under caps, and prints its source.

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
CHARACTERS_A_SECOND = 1_000_000  # that compile, roughly
UNREADABLE = 3  # the exit status, when the cause is printed in place of the source
# llguidance works out all the text that a grammar forces. After `/a+/ /a+/`, or where only ignored text can
# follow, that never ends. JSON has no such place, unless a schema has its own `whitespace_pattern`.
NO_FORCING = '%llguidance {"no_forcing": true}'


def source_of(name: str, text: str, force: bool) -> str:
    """What llguidance compiles. `name` is "json_schema" or "grammar". It raises `ValueError` if the text is neither."""
    from llguidance import LLMatcher
    from llguidance.gbnf_to_lark import any_to_lark

    forcing = (force or name == "json_schema") and "whitespace_pattern" not in text
    if name == "json_schema":
        source = LLMatcher.grammar_from_json_schema(text)
        if forcing:
            return source
    try:
        lark = f"start: %json {text}" if name == "json_schema" else any_to_lark(text)
    except Exception as fault:  # the converter has no type of its own
        raise ValueError(f"it is neither Lark nor GBNF: {fault}") from None
    return LLMatcher.grammar_from_lark(lark if forcing else f"{lark}\n{NO_FORCING}")


def compile_input(name: str, force: bool, tokens: int, outcome: list[tuple[int, str]]) -> None:
    import llguidance

    try:
        source = source_of(name, sys.stdin.buffer.read().decode(), force)
    except ValueError as fault:
        outcome.append((UNREADABLE, str(fault)))
        return
    matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte", n_vocab=max(tokens, 1024)), source, log_level=0)
    if matcher.is_error():  # it may only name a marker that the stand-in for the tokenizer lacks
        llguidance.LLMatcher.validate_grammar(source)
    else:
        matcher.compute_bitmask()
    outcome.append((0, source))


if __name__ == "__main__":
    caps = {resource.RLIMIT_CORE: 0, resource.RLIMIT_CPU: MOST_SECONDS, resource.RLIMIT_DATA: MOST_BYTES}
    for kind, most in caps.items():
        with suppress(ValueError, OSError):  # a lower cap is in force, or the system has no such cap
            resource.setrlimit(kind, (most, most))
    threading.stack_size(STACK_BYTES)
    outcome: list[tuple[int, str]] = []
    thread = threading.Thread(target=compile_input, args=(sys.argv[1], sys.argv[2] == "1", int(sys.argv[3]), outcome))
    thread.start()
    thread.join()
    status, printed = outcome[0] if outcome else (1, "")
    sys.stdout.buffer.write(printed.encode())
    sys.exit(status)
