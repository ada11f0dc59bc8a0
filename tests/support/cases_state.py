"""Writes, what later reads see, and calls that fail."""

import numpy as np
from case_kit import Call, Case, normal, parameter

w = normal("w", 3, 4).astype(np.float32)
RUNNING_SUM = """
    tensor recent[3]
    step next(x: f32) {
      window = concat([recent, x[none]])
      recent := window[1:]
      return sum(window)
    }
    step chunk(x[T]: f32) {
      window = concat([recent, x])
      recent := window[-3:]
      return window[:-3] + window[1:-2] + window[2:-1] + window[3:]
    }
"""


def writes(name, shape, statements, **args):
    """Each of `statements` is an index and a value, written in the language and then as NumPy takes them."""
    expected, results, lines = np.zeros(shape), [], []
    for at, (text, index, value) in enumerate(statements):
        expected[index] = value
        results.append(expected.copy())
        lines += [f"  {text}", f"  after{at} = t"]
    params = ", ".join(parameter(key, value) for key, value in args.items())
    returned = ", ".join(f"after{at}" for at in range(len(statements)))
    text = "\n".join([f"tensor t{list(shape)}", f"step run({params}) {{", *lines, f"  return {returned}", "}\n"])
    return Case(name, text, [Call("run", list(args.values()), results, labels=[text for text, *_ in statements])])


# fmt: off
CASES = [
    Case("a new sequence's length", """
        step run() { return longer_than(0), longer_than(8), longer_than(context) }
    """, [Call("run", [], [True, False, False])]),
    Case("starting values", """
        tensor blank[2]
        tensor count[]: i32 = 10
        tensor filled[2, 2] = [1, 2]
        tensor loaded[3, 4] from "w"
        step run(n) {
          blank := blank + n
          count := count + 1
          filled := filled * 2
          loaded[n] := 0
          return blank, count, filled, loaded
        }
    """, [
        Call("run", [1], [[1.0, 1], 11, [[2.0, 4]] * 2, w * [[1], [0], [1]]]),
        Call("run", [2], [[3.0, 3], 12, [[4.0, 8]] * 2, w * [[1], [0], [0]]]),
    ], {"w": w}),
    Case("old values stay and later reads see the new", """
        tensor t[2] = [1, 2]
        fn read() { return t }
        fn bump(before) {
          t := t + 10
          return before
        }
        step run() {
          old, first = t, t[0]
          passed = bump(t)
          return old, first, passed, read(), t + bump(0), t
        }
    """, [
        Call("run", [], [[1.0, 2], 1.0, [1.0, 2], [11.0, 12], [11.0, 12], [21.0, 22]]),
        Call("run", [], [[21.0, 22], 21.0, [21.0, 22], [31.0, 32], [31.0, 32], [41.0, 42]]),
    ]),
    Case("a write takes its value whole", """
        tensor t[4] = arange(4)
        tensor m[2, 2] = [[1, 2], [3, 4]]
        step run() {
          t[1:] := t[:-1]
          shifted = t
          t := t[::-1]
          m := transpose(m) @ m[::-1]
          return shifted, t, m
        }
    """, [Call("run", [], [[0.0, 0, 1, 2], [2.0, 1, 0, 0], [[6.0, 10], [10, 16]]])]),
    Case("swapped states", """
        tensor a[] = 1
        tensor b[] = 2
        step run() {
          old = a
          a := b
          b := old
          return a, b
        }
    """, [Call("run", [], [2.0, 1.0]), Call("run", [], [1.0, 2.0])]),
    writes("writes at compile-time indices", (3, 4), [
        ("t := x[0]", ..., w[0]), ("t[1] := 5", 1, 5), ("t[-1, 1:3] := x[1, :2]", np.s_[-1, 1:3], w[1, :2]),
        ("t[:, 0] := x[:, 3]", np.s_[:, 0], w[:, 3]), ("t[::-1, ::2] := x[:, :2]", np.s_[::-1, ::2], w[:, :2]),
        ("t[..., none] := x[..., none]", ..., w), ("t[0] := x[2:] > 0", 0, w[2] > 0),
        ("t[[2, 0], 1] := [7, 8]", ([2, 0], 1), [7, 8]),
        ("t[2:2] := 9", np.s_[2:2], 9),
    ], x=w),
    writes("writes at run-time indices", (3, 4, 2), [
        ("t[n] := 1", 1, 1), ("t[ids] := x[..., none]", [2, 0, 2], w[..., None]),
        ("t[:, n, 0] := x[:, 0]", np.s_[:, 1, 0], w[:, 0]),
        ("t[:, ids, 1] := x[:, :3]", np.s_[:, [2, 0, 2], 1], w[:, :3]),
        ("t[ids, ids + n] := x[:, :2]", ([2, 0, 2], [3, 1, 3]), w[:, :2]),
        ("t[ids, :, n] := -x", np.s_[[2, 0, 2], :, 1], -w), ("t[n, n, n] := t[0, 0, 0] * 0 + 4", (1, 1, 1), 4),
    ], x=w, n=1, ids=[2, 0, 2]),
    Case("writes of rows", """
        tensor t[4]: i32
        tensor grid[2, 4]: i32
        step run(ids[T], x[T]) {
          t[ids] := x
          grid[1, :T] := x
          return t, grid
        }
    """, [
        Call("run", [[3, 1, 3], [5, 6, 7]], [[0, 6, 0, 7], [[0, 0, 0, 0], [5, 6, 7, 0]]]),
        Call("run", [[0, 4], [8, 8]], fails="index 4 is outside `t`"),
        Call("run", [[0] * 5, [8] * 5], fails="outside `grid`"),
        Call("run", [[2], [9]], [[0, 6, 9, 7], [[0, 0, 0, 0], [9, 6, 7, 0]]]),
    ]),
    Case("a running sum, a token at a time", RUNNING_SUM,
         [Call("next", [x + 1.0], [total]) for x, total in enumerate([1.0, 3.0, 6.0, 10.0, 14.0])]),
    Case("a running sum, in chunks", RUNNING_SUM, [
        Call("chunk", [[1.0, 2]], [[1.0, 3]]), Call("next", [3.0], [6.0]), Call("chunk", [[4.0, 5]], [[10.0, 14]]),
    ]),
    Case("layers keep their own state and can share a weight", """
        layer scale(name, x) {
          tensor gain[3, 4] from "/w"
          tensor total[4]
          total := total + x * gain[0]
          return total
        }
        step run(x: f32) { return scale("a", x), scale("b", 2 * x) }
        step peek() { return scale("b", 0) }
    """, [
        Call("run", [1.0], [w[0], 2 * w[0]]), Call("run", [2.0], [3 * w[0], 6 * w[0]]), Call("peek", [], [6 * w[0]]),
    ], {"w": w}),
    Case("sources", """
        layer bank(name, n) {
          tensor stacked[3, 4] from "experts.{*}.w"
          tensor either[4] from ["absent", "experts.2.w", "experts.0.w"]
          return stacked[n], either
        }
        step run(n) { return bank("moe", n) }
    """, [Call("run", [1], [w[1], w[2]])], {f"moe.experts.{at}.w": row for at, row in enumerate(w)}),
    Case("a failed call leaves the state as it was", """
        tensor calls[]: i32
        tensor table[3] = [10, 20, 30]
        step run(index, divisor, x[2]: f32) {
          calls := calls + 1
          assert x < 100, "x is too large"
          return calls, table[index], 7 // divisor, 7 % divisor
        }
    """, [
        Call("run", [0, 2, [0.0, 0]], [1, 10.0, 3, 1]),
        Call("run", [3, 2, [0.0, 0]], fails="index 3 is outside `table`"),
        Call("run", [-1, 2, [0.0, 0]], fails="index -1 is outside `table`"),
        Call("run", [2**31 - 1, 2, [0.0, 0]], fails="outside `table`"),
        Call("run", [0, 0, [0.0, 0]], fails="division by zero"),
        Call("run", [0, 2, [0.0, 100]], fails="x is too large"),
        Call("run", [2, -2, [0.0, 0]], [2, 30.0, -4, -1]),
    ]),
    Case("both sides of where are evaluated, and unused values are still checked", """
        tensor table[2] = [1, 2]
        step choose(n) { return where(n < 2, table[n], 0) }
        step unused(n) { y = take_along(table, n[none]) }
    """, [
        Call("choose", [1], [2.0]), Call("choose", [2], fails="outside `table`"),
        Call("unused", [1]), Call("unused", [2], fails="outside `table`"),
    ]),
]
# fmt: on
