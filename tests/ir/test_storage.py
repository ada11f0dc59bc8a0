"""How far back paged state is read, and where that puts it in a page."""

import pytest
from plans import lifted, planned

LAYER = """
layer cached(name, x, pos, window, at) {{
  tensor keys[context, 1, 32]
  keys[pos] := x
  y = attention(x, keys, keys, at, window = window)
  return {}
}}
"""


def layout(folder, calls, result="y", cache="f32", more=""):
    text = LAYER.format(result) + f"step decode(token, pos) {{\nx = ones([1, 32]) * token\nreturn {calls}\n}}\n{more}"
    return planned(lifted(folder, text, 256), cache=cache).plan.state


@pytest.mark.parametrize("cache", ["f32", "f16", "q8_0"])
@pytest.mark.parametrize(
    ("window", "at", "result", "kept"),
    [
        (8, "pos", "y", 8),
        ("none", "pos", "y", None),
        (256, "pos", "y", None),
        (8, "pos - 3", "y", 11),
        (8, "token", "y", None),
        (8, "pos", "y + attention(x, keys, keys, pos, window = 40)", 40),
        (8, "pos", "y + attention(x, keys, keys, pos)", None),
        (8, "pos", "y + keys[pos]", 8),
        (8, "pos", "y + keys[0]", None),
        (8, "pos", "y + sum(keys, axis = 0)", None),
    ],
)
def test_a_window_covers_every_reader(window, at, result, kept, cache, tmp_path):
    slabs = layout(tmp_path, f'cached("a", x, pos, {window}, {at})', result, cache).slabs
    assert {slab.window for slab in slabs.values()} == {kept}


def test_another_step_may_read_any_row(tmp_path):
    peek = 'layer peek(name, n) {\ntensor keys[context, 1, 32]\nreturn keys[n] }\nstep look(n) { return peek("a", n) }'
    assert layout(tmp_path, 'cached("a", x, pos, 8, pos)', more=peek).slabs["a.keys"].window is None


def test_slabs_of_equal_window_lie_together(tmp_path):
    calls = ", ".join(f'cached("{n}", x, pos, {window}, pos)' for n, window in enumerate([8, "none", 40, 8, "none"]))
    slabs = sorted(layout(tmp_path, calls).slabs.values(), key=lambda slab: slab.offset)
    assert [slab.window for slab in slabs] == [None, None, 8, 8, 40]
