import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from lanec.base.errors import Error
from lanec.weights.checkpoint import open_checkpoint

M = np.arange(6, dtype=np.float32).reshape(2, 3)
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


@pytest.mark.parametrize(
    ("declared", "stored"),
    [
        ("transformer.h.0.ln_1.weight", "h.0.ln_1.weight"),
        ("layers.0.up.weight", "model.layers.0.up.weight"),
        ("embeddings.LayerNorm.weight", "bert.embeddings.LayerNorm.gamma"),
        ("bert.embeddings.LayerNorm.bias", "embeddings.LayerNorm.beta"),
    ],
)
def test_aliases(bind, declared, stored):
    assert bind(open_checkpoint({stored: M}), [2, 3], declared).key == stored


def test_the_exact_name_and_the_first_source_win(bind):
    checkpoint = open_checkpoint({"a": M, "model.a": M + 1, "b": M + 2})
    assert bind(checkpoint, [2, 3], "model.a").key == "model.a"
    assert bind(checkpoint, [2, 3], "absent", "b", "a").key == "b"


@pytest.mark.parametrize("stored", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD], ["embed_tokens.weight", HEAD]])
@pytest.mark.parametrize("head_sources", [[HEAD, EMBEDDING], [HEAD], [EMBEDDING]])
def test_a_tied_head_is_the_embedding_however_it_is_stored(tmp_path, declare, stored, head_sources):
    save_file({name: M.copy() for name in stored}, tmp_path / "model.safetensors")
    checkpoint = open_checkpoint(tmp_path)
    embedding, head = checkpoint.bind([declare([2, 3], EMBEDDING), declare([2, 3], *head_sources)], {}).values()
    assert embedding.key == head.key
    np.testing.assert_array_equal(head.values(), M)
    assert checkpoint.unused([embedding, head]) == []


def test_an_untied_head_stays_apart(bind):
    checkpoint = open_checkpoint({EMBEDDING: M, HEAD: M + (M == 5)})
    assert bind(checkpoint, [2, 3], HEAD, EMBEDDING).key == HEAD
    assert checkpoint.unused([bind(checkpoint, [2, 3], EMBEDDING)]) == [HEAD]
    with pytest.raises(Error, match="there is no tensor"):
        bind(open_checkpoint({HEAD: M}), [2, 3], EMBEDDING, config={"tie_word_embeddings": False})


def test_one_array_under_two_names_has_one_key():
    tensors = open_checkpoint({"a": M, "b": M[:], "c": M.copy(), "d": M.reshape(3, 2)}).tensors
    assert [source.key for source in tensors.values()] == ["a", "a", "c", "d"]


def test_unused_weights_leave_out_buffers(bind):
    names = ["h.0.attn.c_attn.weight", "h.0.attn.c_attn.bias", "h.0.attn.bias", "h.0.attn.masked_bias"]
    checkpoint = open_checkpoint({name: M.copy() for name in names})
    assert checkpoint.unused([bind(checkpoint, [2, 3], names[0])]) == ["h.0.attn.c_attn.bias"]


def test_stacking(bind):
    arrays = {f"model.e.{i}.w": (M + i).astype(ml_dtypes.bfloat16) for i in range(11)}
    checkpoint = open_checkpoint(arrays)
    source = bind(checkpoint, [11, 2, 3], "e.{*}.w")
    assert (source.format, source.notice, checkpoint.unused([source])) == ("bf16", None, [])
    np.testing.assert_array_equal(source.values(9), [M + 9, M + 10])
    with pytest.raises(Error, match=r"is \[11, 2, 3\].*declared as \[4, 2, 3\]"):
        bind(checkpoint, [4, 2, 3], "e.{*}.w")

    mixed = bind(open_checkpoint({"0": M[0], "1": M[1].astype(np.float16)}), [2, 3], "{*}")
    assert "converted to f32" in mixed.notice
    np.testing.assert_array_equal(mixed.values(), M)
    assert bind(open_checkpoint({"0": 4.0, "1": 5.0}), [2], "{*}").values().tolist() == [4, 5]
    with pytest.raises(Error, match="cannot stack"):
        bind(open_checkpoint({"0": M, "1": M.T}), [2, 2, 3], "{*}")


def test_shards_are_joined_along_their_first_axis(bind):
    table = np.arange(21, dtype="f").reshape(7, 3)
    shards = {f"t.shard_{i}": rows.copy() for i, rows in enumerate(np.split(table, [3, 3, 6]))}
    source = bind(open_checkpoint(shards), [7, 3], "t.shard_{*}")
    for start, stop in [(0, 7), (2, 4), (3, 6), (6, 7)]:
        np.testing.assert_array_equal(source.values(start, stop), table[start:stop])
    with pytest.raises(Error, match="not matrices of one width"):
        bind(open_checkpoint({"0": M, "1": M.T}), [5, 3], "{*}")
    del shards["t.shard_3"]
    with pytest.raises(Error, match=r"is \[6, 3\].*declared as \[7, 3\]"):
        bind(open_checkpoint(shards), [7, 3], "t.shard_{*}")


def test_integers_fill_a_float_tensor(bind):
    source = bind(open_checkpoint({"a": M.astype(np.int64).T}), [3, 2], "a")
    np.testing.assert_array_equal(source.values(), M.T, strict=True)


@pytest.mark.parametrize(
    ("shape", "name", "dtype", "message"),
    [
        ([2, 3], "mlp.up_prj.weight", "f32", "did you mean `mlp.up_proj.weight`"),
        ([2, 4], "mlp.up_proj.weight", "f32", r"is \[2, 3\] in the given arrays, but is declared as \[2, 4\]"),
        ([3, 2], "mlp.up_proj.weight", "f32", "stored transposed"),
        ([2, 3], "mlp.up_proj.weight", "i32", "declared as i32"),
    ],
)
def test_a_mismatch_is_reported_at_the_declaration(bind, shape, name, dtype, message):
    with pytest.raises(Error, match=message) as caught:
        bind(open_checkpoint({"mlp.up_proj.weight": M}), shape, name, dtype=dtype)
    assert "model.step:7:3" in str(caught.value)


def test_weights_that_need_their_scales_are_not_read_bare(bind, declare):
    checkpoint = open_checkpoint({"w": M.astype(ml_dtypes.float8_e4m3fn), "w_scale": 0.5, "q": M.astype(np.int8)})
    with pytest.raises(Error, match="does not read `w_scale`"):
        bind(checkpoint, [2, 3], "w")
    assert len(checkpoint.bind([declare([2, 3], "w"), declare([], "w_scale")], {})) == 2
    with pytest.raises(Error, match="quantization_config"):
        bind(checkpoint, [2, 3], "q", config={"quantization_config": {"bits": 8}})


def test_random_weights_depend_on_the_name_alone(bind):
    first, again, other = (bind(open_checkpoint("random"), [64, 3, 255], name) for name in "aab")
    np.testing.assert_array_equal(first.values()[5:9], again.values(5, 9))
    assert first.key == again.key != other.key
    assert abs(np.corrcoef(first.values().ravel(), other.values().ravel())[0, 1]) < 0.02
    assert first.values().std() == pytest.approx(255**-0.5, rel=0.02)
    assert np.abs(bind(open_checkpoint("random"), [99], "a").values() - 1).max() < 0.11


def test_random_weights_follow_the_config(bind):
    random = open_checkpoint("random")
    assert random.identity is None
    for config, format in [({}, "f32"), ({"dtype": "bfloat16"}, "bf16"), ({"torch_dtype": "float16"}, "f16")]:
        assert bind(random, [2, 3], "a", config=config).format == format
    assert set(bind(random, [99], "a", dtype="i32").values()) == {0, 1}
    for tied, name in [(True, EMBEDDING), (False, HEAD)]:
        head = bind(random, [2, 3], HEAD, EMBEDDING, config={"tie_word_embeddings": tied})
        assert head.key == bind(random, [2, 3], name).key


@pytest.mark.parametrize(
    ("embedding", "head", "tied", "same"),
    [
        ((EMBEDDING, HEAD), (HEAD, EMBEDDING), True, True),
        ((EMBEDDING, HEAD), (HEAD, EMBEDDING), None, True),  # the program's default ties them
        ((EMBEDDING, HEAD), (HEAD, EMBEDDING), False, False),
        ((EMBEDDING,), (HEAD, EMBEDDING), True, True),
        ((EMBEDDING,), (HEAD,), True, True),
        ((EMBEDDING,), (HEAD,), None, False),
    ],
)
def test_random_weights_give_a_tied_head_the_embeddings_values(declare, embedding, head, tied, same):
    tensors = [declare([2, 3], *names) for names in (embedding, head)]
    first, second = open_checkpoint("random").bind(tensors, {"tie_word_embeddings": tied}).values()
    assert np.array_equal(first.values(), second.values()) == (first.key == second.key) == same
