"""Lanes from program text."""

import warnings
import zlib

import lanec

# A little state, and a step without any.
COUNTER = """
tensor total[8]
step decode(token, pos) {
  total := total * 0.5 + token
  return total + pos
}
step double(x[T, 8]: f32) { return 2 * x }
"""


def compile_text(folder, text, weights="random", **options):
    """Notices are kept in `lane.backend.notices`, and not raised as warnings."""
    path = folder / f"program{zlib.crc32(text.encode())}.step"
    path.write_text(text, encoding="utf-8")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", lanec.Notice)
        return lanec.compile(path, weights=weights, **options)


def as_list(results):
    return [] if results is None else list(results) if isinstance(results, tuple) else [results]
