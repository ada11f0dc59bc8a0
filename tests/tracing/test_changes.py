"""A traced function gives what the plain function would give now, whatever has changed since it was traced."""

import warnings
from dataclasses import dataclass
from textwrap import dedent

import numpy as np
import pytest

import lanec

X = np.float32([1, 2, 3])
IMPORTS = """
from dataclasses import dataclass
from functools import cached_property
import collections, enum, functools, itertools, os, random, sys, threading, time, types
import numpy as np
import lanec
from types import SimpleNamespace as Space
"""

# Some code that defines `f`, and then on its last line, a change.
WATCHED = {
    "a global": "g = 1.0\nf = lambda x: x * g\ng = 2",
    "the sign of a zero": "g = 0.0\nf = lambda x: 1 / (x * g)\ng = -0.0",
    "a global that is branched on": "on = False\nf = lambda x: x + 1 if on else x\non = True",
    "a global that hides a built-in": "f = lambda x: abs(x)\nabs = lambda x: -x",
    "a cell": "def make(g):\n def put(v):\n  nonlocal g; g = v\n return lambda x: x * g, put\nf, put = make(1)\nput(2)",
    "a default": "def f(x, g=1): return x * g\nf.__defaults__ = (2,)",
    "a keyword's default": "def f(x, *, g=1): return x * g\nf.__kwdefaults__['g'] = 2",
    "a list as a default": "def f(x, g=[1]): return x * g[-1]\nf.__defaults__[0].append(2)",
    "reloaded code": "f = lambda x: x\nf.__code__ = (lambda x: -x).__code__",
    "a function's attribute": "f = lambda x: x * f.g\nf.g = 1\nf.g = 2",
    "a helper's global": "g = 1\nh = lambda x: sum(x * g for _ in 'ab')\nf = lambda x: h(x)\ng = 2",
    "a traced helper's global": "g = 1\nh = lanec.jit(lambda x: x * g)\nf = lambda x: h(x)\ng = 2",
    "another helper": "h = np.sin\nf = lambda x: h(x)\nh = np.cos",
    "a partial": "s = Space(g=1)\nf = functools.partial(lambda x, s: x * s.g, s=s)\ns.g = 2",
    "nested attributes": "s = Space(a=Space(g=1))\nf = lambda x: x * s.a.g\ns.a.g = 2",
    "through a local": "s = Space(a=Space(g=1))\ndef f(x):\n t = Space(u=s)\n return x * t.u.a.g\ns.a.g = 2",
    "an attribute after a choice": "s, t = Space(g=1), Space(g=1)\nf = lambda x: x * (s if x.ndim else t).g\ns.g = 2",
    "a module's attribute": "m = types.ModuleType('m'); m.g = 1\nf = lambda x: x * m.g\nm.g = 2",
    "an import": """
        m = sys.modules['_gain'] = types.ModuleType('_gain')
        m.g = 1
        def f(x):
            from _gain import g
            return x * g
        m.g = 2""",
    "a class's attribute": "class A: g = 1\nclass B(A): pass\nb = B()\nf = lambda x: x * b.g\nA.g = 2",
    "an attribute that comes to hide one": "class A: g = 1\na = A()\nf = lambda x: x * a.g\na.g = 2",
    "a new attribute": "s = Space()\ndef f(x):\n try: return x * s.g\n except AttributeError: return x\ns.g = 2",
    "a slot": "class A: __slots__ = ['g']\na = A(); a.g = 1\nf = lambda x: x * a.g\na.g = 2",
    "a property": "class A: g = property(lambda a: a.s)\na = A(); a.s = Space(h=1)\nf = lambda x: x * a.g.h\na.s.h = 2",
    "a cached property": "class A: g = cached_property(lambda a: 1)\na = A()\nf = lambda x: x * a.g\na.g = 2",
    "__getattr__": "class A(dict): __getattr__ = dict.__getitem__\na = A(g=1)\nf = lambda x: x * a.g\na['g'] = 2",
    "a method's parent": """
        class A:
            def __init__(self): self.g, self.noise = 1, np.random.rand()
            def __call__(self, x): return x * self.g
        class B(A):
            def __call__(self, x): return super().__call__(x) + 1
        f = B()
        f.g = 2""",
    "a class method": "class A:\n g = 1\n h = classmethod(lambda cls, x: x * cls.g)\nf = A().h\nA.g = 2",
    "a constructor": "g = 1\nclass A:\n def __init__(self): self.g = g\nf = lambda x: x * A().g\ng = 2",
    "an operator": "class A:\n def __mul__(self, x): return x * self.g\na = A(); a.g = 1\nf = lambda x: a * x\na.g = 2",
    "a dataclass": "@dataclass\nclass A: g: int\na = A(1)\nf = lambda x: x * len(f'{a}') * (a == A(1))\na.g = 10",
    "an enum": "E = enum.Enum('E', 'A B')\ns = Space(e=E.A)\nf = lambda x: x * s.e.value + (s.e is E.B)\ns.e = E.B",
    "a named tuple": "t = collections.namedtuple('T', 'g')([1])\nf = lambda x: x * t.g[0]\nt.g[0] = 2",
    "a list's item": "g = [1, 1]\nf = lambda x: x * g[-1]\ng.append(2)",
    "a list's layers": "g = [Space(w=1)]\nf = lambda x: sum(x * layer.w for layer in g)\ng[0].w = 2",
    "a dict's item": "g = {'a': [1]}\nf = lambda x: x * g['a'][0]\ng['a'][0] = 2",
    "a dict's missing item": "g = {}\nf = lambda x: x * g.get('a', 1)\ng['a'] = 2",
    "a dict's order": "g = collections.OrderedDict(a=1, b=2)\nf = lambda x: x * [*g.values()][0]\ng.move_to_end('a')",
    "a set": "g = {1}\nf = lambda x: x * len(g)\ng.add(2)",
    "another array": "w = np.ones(3)\nf = lambda x: x * w\nw = w + 1",
    "an array that is written": "w = np.ones((3, 3), 'f')\nf = lambda x: x @ w.T\nw[0, 1] = 2",
    "what is worked out from an array": "w = np.ones((3, 2), order='F')\nf = lambda x: x * w.sum()\nw[1, 0] = 2",
    "a read-only view": "v = np.ones(6)\nw = v[::2]; w.flags.writeable = False\nf = lambda x: x * w\nv[2] = 2",
    "an array's shape": "w = np.ones(1)\nf = lambda x: x * w\nw.shape = (1, 1)",
    "what it sets itself": "n = 0\ndef f(x):\n global n; n = min(n + 1, 1)\n return x * n * g\ng = 1\ng = 2",
}
UNWATCHED = {
    "a name in a string": "s = Space(g=1)\nf = lambda x: x * getattr(s, 'g')\ns.g = 2",
    "globals()": "g = 1\nf = lambda x: x * globals()['g']\ng = 2",
    "a thread's own": "s = threading.local(); s.g = 1\nf = lambda x: x * s.g\ns.g = 2",
    "a buffer": "b = bytearray([1])\nf = lambda x: x * np.frombuffer(b, 'u1')\nb[0] = 2",
    "a mask": "m = np.ma.array([1, 2])\nf = lambda x: x * float(m.sum())\nm[1] = np.ma.masked",
    "a row of a large table": "t = np.zeros((1 << 18, 3), 'f')\nf = lambda x: x + t[5]\nt[5] = 2",
}
# Each call gives another value.
RESTLESS = {
    "NumPy's random numbers": "f = lambda x: x + np.random.rand()",
    "a generator of them": "r = np.random.default_rng(0)\nf = lambda x: x + r.normal(size=3)",
    "Python's": "from random import random\nf = lambda x: x + random()",
    "the time": "f = lambda x: x + np.float64(time.perf_counter())",
    "an iterator": "c = itertools.count()\nf = lambda x: x + next(c)",
    "a counter": "s = Space(n=0)\ndef f(x):\n s.n += 1\n return x + s.n",
    "an array that it updates": "w = np.zeros(3)\ndef f(x):\n w[0] += 1\n return x + w",
}


def defined(source):
    names = {"__name__": "example"}
    exec(IMPORTS + source, names)
    return names


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", [*WATCHED, *UNWATCHED])
def test_a_change_is_seen(name):
    source, _, change = dedent((WATCHED | UNWATCHED)[name]).rpartition("\n")
    names = defined(source)
    plain = names["f"]
    jitted = lanec.jit(plain, target="numpy")
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always")
        kept = jitted.compile(X)
        before = [jitted(X) for _ in range(5)]
    np.testing.assert_array_equal(before, [plain(X)] * 5)
    assert any("traced on each call" in str(notice.message) for notice in notices) == (name in UNWATCHED)
    exec(change, names)
    assert not np.array_equal(plain(X), before[0])
    for function in (kept, jitted)[:: 1 if len(name) % 2 else -1]:
        np.testing.assert_array_equal(function(X), plain(X), strict=True)


@pytest.mark.parametrize("source", RESTLESS.values(), ids=RESTLESS)
def test_what_differs_on_each_call_is_traced_on_each_call_and_compiled_twice(source):
    jitted, results, signatures = lanec.jit(defined(source)["f"], target="numpy"), set(), set()
    with pytest.warns(lanec.Notice, match="traced on each call, which is slow: `"):
        for _ in range(20):
            results.add(jitted(X).tobytes())
            signatures.add(jitted.handle.signature)
    assert (len(results), len(signatures)) == (20, 2)


def test_changed_numbers_and_weights_are_fed_to_the_same_kernels():
    class Layer:
        def __init__(self):
            self.weights, self.temperature, self.steps = np.ones((3, 400), np.float32), 1.0, 0

        @lanec.jit
        def apply(self, x):
            return x @ self.weights / self.temperature

    layer, handles = Layer(), []
    for step in range(4):
        layer.temperature, layer.weights[0] = 2.0**step, step
        for _ in range(2):
            layer.steps += 1  # which it does not read
            np.testing.assert_array_equal(layer.apply(X), X @ layer.weights / layer.temperature)
            handles.append(Layer.apply.handle)
    assert handles[::2] == handles[1::2] and len({handle.signature for handle in handles}) == 2
    other = Layer()
    np.testing.assert_array_equal(other.apply(X), X @ other.weights)
    assert (3, 400) not in [x.shape for x in Layer.apply.handle.graph.params]  # its own weights are packed


@dataclass(frozen=True)
class Frozen:
    gain: object


class Equal:
    def __init__(self, gain):
        self.gain = gain

    def __eq__(self, other):
        return self.gain == other.gain

    def __hash__(self):
        return 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda gain: gain, lambda gain: gain),
        (Frozen, lambda held: held.gain),
        (Equal, lambda held: held.gain),
        (lambda gain: frozenset([gain]), min),
        (lambda gain: {gain: None}, min),
    ],
)
def test_arguments_that_are_equal_but_differ(wrap, unwrap):
    def f(x, held):
        return x * unwrap(held), 1 / (x * unwrap(held))

    jitted, x = lanec.jit(f, target="numpy"), np.array([True])
    for gain in (1, 1.0, True, np.int8(1), np.float32(1), 0.0, -0.0, 1):
        for got, expected in zip(jitted(x, wrap(gain)), f(x, wrap(gain)), strict=True):
            np.testing.assert_array_equal(got, expected, strict=True)


def test_an_argument_that_is_mutated_and_one_that_is_made_anew():
    traces = []
    jitted = lanec.jit(lambda x, held: traces.append(x) or x * held[0].gain, target="numpy")
    assert [jitted(X, [Frozen(2)])[0] for _ in range(3)] == [2] * 3 and len(traces) == 1
    held = Equal(1)
    for held.gain in (1, 2):
        assert jitted(X, [held])[0] == held.gain


def test_an_integer_argument_that_keeps_changing_is_not_compiled_each_time():
    jitted, signatures = lanec.jit(lambda x, step: x * 0.9**step, target="numpy"), set()
    for step in range(6):
        np.testing.assert_array_equal(jitted(X, step), X * 0.9**step)
        signatures.add(jitted.handle.signature)
    assert len(signatures) == 2


@pytest.mark.filterwarnings("ignore:each call compares")
def test_large_constants_are_compared_with_a_notice_unless_they_cannot_change():
    weights = np.ones((1 << 19, 3), np.float32)
    for notices, held in enumerate([np.frombuffer(weights.tobytes(), np.float32).reshape(-1, 3), weights]):
        jitted = lanec.jit(lambda x, held=held: held @ x, target="numpy")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            handles = [jitted(X) is None or jitted.handle for _ in range(4)]
        assert [str(x.message)[:24] for x in caught] == ["each call compares 6 MiB"] * notices
        assert handles[1] is handles[3]
    weights[-1] = 0
    assert jitted(X)[-1] == 0


def test_the_handle_of_a_block_refuses_a_constant_that_has_been_written():
    weights, scratch = np.ones((3, 3), np.float32), np.zeros(3, np.float32)
    with lanec.trace(target="numpy") as t:
        y = t.input(X) @ weights.T + scratch
        scratch += 1
        y = y + scratch
    np.testing.assert_array_equal(t.handle(X), [7] * 3)
    weights[0, 0] = 2
    with pytest.raises(lanec.Error, match="has been written since"):
        t.handle(X)


def test_equal_graphs_name_their_own_lines_for_a_check_inside_a_score():
    def first(_, head, *rest):
        return lanec.ops.f32([0])[head]

    def second(_, head, *rest):
        return lanec.ops.f32([0])[head]

    for score in (first, second):
        with pytest.raises(lanec.Error, match=f"test_changes.py:{score.__code__.co_firstlineno + 1}:"):
            lanec.jit(lambda q, score=score: lanec.ops.attention(q, q, q, score=score), target="numpy")(
                np.ones((1, 2, 4), "f")
            )
