"""Edited intermediates, held against arithmetic by hand and against forward hooks on transformers' model."""

from functools import cache

import numpy as np
import pytest
from goldens import EVERYTHING, FOLDER
from small_lanes import drain, small_lane, tokens

import lanec
from lanec import Edit

LAYER, HEADS = "model.layers.0.return", "model.layers.1.self_attn.y"
STEER, PATCH = np.random.default_rng(0).normal(size=(2, 3, 32)).astype("f")
pytestmark = pytest.mark.filterwarnings("ignore:.*reads every position")
TARGETS = ["numpy", *["cpu", "wgpu"] * EVERYTHING]

# `alias` and `keep.return` are the tensor that `x` is, and `x` is bound twice.
PLAIN = """
tensor seen[context, 4]
layer keep(name, x, pos) {
  seen[pos] := x
  return x
}
step decode(token, pos) {
  x = zeros(4) + token
  x = x + arange(4)
  alias = x
  kept = keep("keep", x, pos)
  count = token + 1
  recent = seen[:pos + 1, 0]
  if token > 5 { z = x * 2 } else { z = x * 3 }
  return stack([x, alias, kept, seen[pos], z + 0 * sum(recent)])
}
step encode(ids[T]) {
  rows = f32(ids)[:, none] * ones(2)
  return rows + 1
}
"""


@cache
def plain(target, edit=("x", "alias", "keep.return", "z", "rows"), context=8):
    return lanec.compile(PLAIN, weights={}, target=target, context=context, edit=edit, edit_positions=8, capture="x")


def lane_of(kind="attention", target="cpu"):
    names = {"attention": ("model.layers.?.return", HEADS), "recurrent": "backbone.layers.0.return"}[kind]
    return small_lane(kind, target, edit=names, edit_positions=8)


def edited(lane, edits):
    sequence = lane.sequence()
    sequence.edit(edits)
    return sequence


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("name", "changed"), [("x", [0, 1, 2, 3]), ("alias", [1]), ("keep.return", [2]), ("z", [4])])
def test_an_edit_reaches_only_the_code_that_reads_its_name(target, name, changed):
    want = plain(target).sequence().prefill([2, 7], all_logits=True)
    want[:, changed] += 10
    want[:, 4] += [[30], [20]] if name == "x" else 0
    sequence = edited(plain(target), Edit(name, add=10))
    np.testing.assert_array_equal(sequence.prefill([2, 7], all_logits=True), want)
    np.testing.assert_array_equal(sequence.captured["x"], want[:, 0])


@pytest.mark.parametrize("target", TARGETS)
def test_edits_apply_in_order_at_their_positions_and_elements(target):
    edits = [
        Edit("x", add=100),
        Edit("x", replace=[[1, 2], [3, 4]], positions=[1, 4], index=slice(2)),
        Edit("x", add=np.arange(4), positions=slice(3, None)),
        Edit("x", replace=-np.inf, positions=5, index=-1),
    ]
    want = np.arange(4) + np.full((7, 1), 100.0)
    want[[1, 4], :2] = [[1, 2], [3, 4]]
    want[3:] += np.arange(4)
    want[5, -1] = -np.inf
    np.testing.assert_array_equal(edited(plain(target), edits).prefill([0] * 7, all_logits=True)[:, 0], want)


@pytest.mark.parametrize("target", TARGETS)
def test_in_other_steps_a_position_is_a_row(target):
    sequence = edited(plain(target), Edit("rows", replace=[5, 6], positions=1))
    np.testing.assert_array_equal(sequence.call("encode", [1, 2, 3]), [[2, 2], [6, 7], [4, 4]])


def test_the_logits_are_those_of_transformers_with_hooks():
    torch, transformers = (pytest.importorskip(x, reason="no `verify` extra") for x in ("torch", "transformers"))
    model = transformers.AutoModelForCausalLM.from_pretrained(FOLDER / "llama", dtype=torch.float32)
    steer, ids = torch.tensor(STEER[0], requires_grad=True), tokens(50)

    def patch(module, arguments, x):
        x[0, [2, 41, 7]] = torch.tensor(PATCH)

    def ablate(module, arguments):
        arguments[0][0, 30:, 16:24] = 0

    model.model.layers[0].register_forward_hook(patch)
    model.model.layers[1].self_attn.o_proj.register_forward_pre_hook(ablate)
    for layer in model.model.layers:
        layer.register_forward_hook(lambda module, arguments, x: x + steer)
    with torch.no_grad():
        want = model(torch.tensor([ids])).logits[0].numpy()
    edits = [
        Edit(LAYER, replace=PATCH, positions=[2, 41, 7]),
        Edit(HEADS, replace=0, positions=slice(30, None), index=2),
        Edit("model.layers.*.return", add=steer),
    ]
    np.testing.assert_allclose(edited(lane_of(), edits).prefill(ids, all_logits=True), want, atol=1e-4)
    assert np.abs(lane_of().sequence().prefill(ids, all_logits=True) - want).max() > 0.1


def test_an_authored_prefill_takes_the_same_edits():
    edits, ids = [Edit(LAYER, replace=PATCH, positions=[2, 41, 7])], tokens(50)
    lane = small_lane("attention", "numpy", program="prefill", edit=LAYER, context=64)
    np.testing.assert_allclose(edited(lane, edits).prefill(ids), edited(lane_of(), edits).prefill(ids), atol=1e-4)
    with pytest.raises(lanec.Error, match="do not both have it for each token"):
        program = "step decode(token, pos) { x = f32(token) }\nstep prefill(tokens[T], pos) { x = f32(tokens[-1]) }"
        lanec.compile(program, weights={}, target="numpy", edit="x")


@pytest.mark.parametrize("kind", ["attention", *["recurrent"] * EVERYTHING])
def test_edits_follow_a_sequence_and_touch_no_other(kind, tmp_path):
    lane, ids, name = lane_of(kind), tokens(60), "*layers.0.return"
    first, second = Edit(name, replace=PATCH, positions=[2, 41, 50]), Edit(name, add=STEER[0])
    clean = small_lane(kind).sequence().prefill(ids, all_logits=True)
    sequence = edited(lane, first)
    want = sequence.prefill(ids, all_logits=True)
    np.testing.assert_array_equal(want[:2], clean[:2])
    assert np.abs(want[2] - clean[2]).max() > 0.1

    sequence.rollback(45)
    fork = sequence.fork()
    fork.edit(second)
    steered = fork.prefill(ids[45:], all_logits=True)
    assert np.abs(steered[0] - want[45]).max() > 0.1
    fork.save(tmp_path / "saved")
    restored, untouched = lane.restore(tmp_path / "saved"), lane.sequence()
    restored.rollback(45)
    untouched.prefill(ids[:45])
    for pos in range(45, 52):
        found = lane.decode([sequence, untouched, restored], [ids[pos]] * 3)
        np.testing.assert_array_equal(found, [want[pos], clean[pos], steered[pos - 45]])
    restored.rollback(40)  # to before the second edit
    np.testing.assert_array_equal(restored.prefill(ids[40:], all_logits=True), want[40:])
    restored.rollback(0)
    restored.edit([])
    np.testing.assert_array_equal(restored.prefill(ids, all_logits=True), clean)
    with pytest.raises(lanec.Error, match="the same `edit`"):
        small_lane(kind).restore(tmp_path / "saved")


def test_a_cached_prefix_serves_only_requests_with_its_edits():
    lane, prompt = lane_of(), tokens(40)
    choices = [None, Edit(LAYER, add=3 * STEER[0]), Edit(LAYER, add=3 * STEER[1]), Edit(LAYER, replace=0, positions=3)]
    want = []
    for edits in choices:
        sequence = edited(lane, edits or [])
        want.append([int(sequence.prefill(prompt).argmax())])
        while len(want[-1]) < 8:
            want[-1].append(int(sequence.decode(want[-1][-1]).argmax()))
    assert len({tuple(x) for x in want}) > 2
    with lanec.Engine(lane) as engine:
        for cached in (0, 32):
            for edits, answer in zip(choices[::-1], want[::-1], strict=True):
                request = engine.submit(prompt, 8, ignore_end=True, temperature=0, edits=edits)
                drain(engine)
                assert (request.tokens, request.cached_tokens) == (answer, cached)
        together = [engine.submit(prompt, 8, ignore_end=True, edits=x, speculate="lookup") for x in choices]
        drain(engine)
    assert [request.tokens for request in together] == want
    generation = lane.generate(prompt, 8, ignore_end=True, edits=choices[1])
    list(generation)
    assert generation.tokens == want[1]


@pytest.mark.parametrize(
    ("edits", "words"),
    [
        (Edit("alia", add=1), "did you mean `alias`"),
        (Edit("x"), "either `replace` or `add`"),
        ({"x": 1}, "an edit cannot be 'x'"),
        (Edit("x", add=np.ones(5)), r"(?s)shape \[5\], which does not fit `x`.*give \[4\]"),
        (Edit("x", add=np.ones((2, 4))), "list `positions`"),
        (Edit("x", add=np.ones((2, 4)), positions=[3, 4, 5]), r"\[3, 4\] for one at each"),
        (Edit("x", add="up"), "must hold numbers"),
        (Edit("x", add=1, index=4), "`index` does not fit `x`"),
        (Edit("x", add=1, positions=-1), "`positions` cannot be -1"),
        (Edit("x", add=1, positions=slice(2, 6, 2)), "cannot have a step"),
        (Edit("x", add=1, positions=1), "position 1 has already run"),
        (Edit("[xz]", add=1, positions=range(2, 7)), "larger `edit_positions`"),
    ],
)
def test_a_mistake_is_refused_and_changes_nothing(edits, words):
    sequence = edited(plain("numpy"), Edit("x", add=1))
    sequence.prefill([0, 0])
    with pytest.raises(lanec.Error, match=words):
        sequence.edit(edits)
    np.testing.assert_array_equal(sequence.decode(0)[0], [1, 2, 3, 4])


def test_what_cannot_be_edited_is_refused():
    for name, words in (("aliass", "did you mean `alias`"), ("count", "`f32` values"), ("recent", "follow from `pos`")):
        with pytest.raises(lanec.Error, match=words):
            plain("numpy", name)
    with pytest.raises(lanec.Error, match="compile it with `edit=`"):
        plain("numpy", ()).sequence().edit(Edit("x", add=1))
    assert edited(plain("numpy", "*"), Edit("alias", add=1)).decode(0)[1, 0] == 1
