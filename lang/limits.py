"""What keeps lifting quick and its recursion shallow. `docs/language.md` states each of these."""

MAX_FILE_BYTES = 2**20
MAX_USE_DEPTH = 16
MAX_NESTING = 64  # of brackets, blocks and expressions, in the text
MAX_CALL_DEPTH = 48
MAX_DEPTH = 200  # of calls, blocks and expressions together; each takes about three Python frames
MAX_ITEMS = 1_000_000  # the iterations of a loop, and the items of a list with those of the lists inside it
MAX_LIST_DEPTH = 12
MAX_STRING = 1_000  # characters in a string, a name or a path
MAX_SOURCES = 64  # names after one `from`
MAX_INTEGER_BITS = 128
MAX_ROW_COUNT_TEXT = 400  # characters in the formula of a row count
MAX_ROW_COUNT_BITS = 63  # of its value, at the most rows that a call can pass
MAX_OPS = 250_000  # in one step
MAX_WORK = 10_000_000  # a unit is about one name or operator evaluated
MAX_EINSUM_OPERANDS = 32
