import json
import os
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
from compiling import compile_text
from goldens import FOLDER, expected
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from small_lanes import CHUNK, CONTEXT, COUNTER, KINDS, small_lane, state_of, tokens
from swept import gguf_with

import lanec
from tests.fuzz.saved_sequences import write

# The first 30 tokens of the `jamba` golden. Every later version must open this file, so it is never made again.
VERSION_1 = Path(__file__).with_name("saved") / "version-1.safetensors"


def saved(lane, ids, path):
    sequence = lane.sequence()
    sequence.prefill(ids)
    sequence.save(path)
    return sequence


def llama_from(folder, **options):
    return lanec.compile(weights=folder, **{"target": "numpy", "context": CONTEXT, "cache": "f32"} | options)


@pytest.fixture(scope="module")
def llama_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "llama"
    saved(small_lane("attention"), tokens(9), path)
    return path


@pytest.mark.parametrize(
    ("kind", "options"),
    [*((kind, {}) for kind in KINDS), ("attention", {"cache": "q8_0"}), ("qwen3_next", {"cache": "f16"})],
)
def test_restore_gives_the_same_bits_and_can_roll_back(kind, options, tmp_path):
    lane, ids = small_lane(kind, **options), tokens(4 * CHUNK + 3)
    sequence = saved(lane, ids, tmp_path / "s")
    restored = lane.restore(tmp_path / "s")
    assert restored.pos == len(ids)
    assert state_of(restored) == state_of(sequence)
    for pos in (len(ids), len(ids) - 2, 40, 0):
        for each in (restored, sequence):
            each.rollback(pos)
        np.testing.assert_array_equal(restored.prefill([1, 2, 3]), sequence.prefill([1, 2, 3]))


@pytest.mark.parametrize("target", ["cpu", "numpy"])
def test_version_1_opens_and_continues_as_transformers_does(target):
    ids, logits = expected("jamba")
    sequence = small_lane("hybrid", target).restore(VERSION_1)
    np.testing.assert_allclose(sequence.prefill(ids[30:], all_logits=True), logits[30:], atol=1e-4)
    sequence.rollback(11)
    np.testing.assert_allclose(sequence.decode(ids[11]), logits[11], atol=1e-4)


@pytest.mark.parametrize(("source", "target"), [("cpu", "numpy"), ("numpy", "cpu")])
def test_other_steps_are_saved_even_once_their_calls_are_forgotten(source, target, tmp_path):
    lane, other = (compile_text(tmp_path, COUNTER, target=name, context=64) for name in (source, target))
    sequence = lane.sequence()
    other.sequence().save(tmp_path / "empty")
    assert state_of(lane.restore(tmp_path / "empty")) == state_of(sequence)
    sequence.call("encode", 3)
    for _ in range(300):
        sequence.call("tick", 1)
    sequence.prefill([1, 2, 3])
    sequence.call("decode", 9, 40)
    sequence.save(tmp_path / "s")
    restored = other.restore(tmp_path / "s")
    assert state_of(restored) == state_of(sequence)
    restored.rollback(1)
    assert (restored.state["total"], restored.state["shift"], restored.state["seen"].sum()) == (201, 3, 2)


def test_it_opens_with_a_copied_checkpoint_another_target_and_another_context(llama_file, tmp_path):
    folder = Path(shutil.copytree(FOLDER / "llama", tmp_path / "moved", copy_function=shutil.copyfile))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"transformers_version": "9", "_name_or_path": "x"}))
    ours = small_lane("attention").restore(llama_file).decode(5)
    np.testing.assert_allclose(llama_from(folder, context=20).restore(llama_file).decode(5), ours, atol=1e-4)
    with pytest.raises(lanec.Error, match="holds 9 positions, and the context is 8"):
        llama_from(folder, context=8).restore(llama_file)


def test_another_program_other_weights_and_another_config_are_refused_by_name(llama_file, tmp_path):
    with pytest.raises(lanec.Error, match=r"another program: `llama\.step`, not `mamba\.step`"):
        small_lane("recurrent").restore(llama_file)
    with pytest.raises(lanec.Error, match="another config: `rms_norm_eps` was"):
        llama_from(FOLDER / "llama", config={"rms_norm_eps": 0.5}).restore(llama_file)
    with pytest.raises(lanec.Error, match="`quant` was None, and is f16"):
        llama_from(FOLDER / "llama", quant="f16").restore(llama_file)
    with pytest.raises(lanec.Error, match=r"only this lane has the state `.*lora_down"):
        llama_from(FOLDER / "llama", lora_rank=2).restore(llama_file)

    weights = Path(shutil.copytree(FOLDER / "llama", tmp_path / "tuned")) / "model.safetensors"
    with safe_open(weights, "numpy") as file:
        last = file.offset_keys()[-1]
    data = bytearray(weights.read_bytes())
    data[-2] ^= 1
    weights.write_bytes(data)
    with pytest.raises(lanec.Error, match=f"other weights than .*tuned: `{last}` differs"):
        llama_from(weights.parent).restore(llama_file)


def test_a_program_may_change_its_comments_and_spaces_but_not_its_statements(tmp_path):
    def lane(text):
        return compile_text(tmp_path, text, target="numpy", context=64)

    saved(lane(COUNTER), [1, 2], tmp_path / "s")
    assert lane("# It counts.\n" + COUNTER.replace(" + ", "+")).restore(tmp_path / "s").pos == 2
    with pytest.raises(lanec.Error, match="another program"):
        lane(COUNTER.replace("0.5", "0.25")).restore(tmp_path / "s")


def test_a_lane_saves_as_the_program_that_it_was_compiled_from(tmp_path):
    program = tmp_path / "counter.step"
    lanes = []
    for text in (COUNTER, COUNTER, COUNTER.replace("0.5", "0.25")):
        program.write_text(text)
        lanes.append(lanec.compile(program, weights="random", target="numpy", context=64))
    saved(lanes[0], [1, 2], tmp_path / "s")
    assert lanes[1].restore(tmp_path / "s").pos == 2
    with pytest.raises(lanec.Error, match=r"a version of `counter\.step` with other statements"):
        lanes[2].restore(tmp_path / "s")


def test_rows_that_do_not_start_as_zeros_come_back_as_they_were(tmp_path):
    text = "tensor free[context] = 1\nstep decode(token, pos) {\n free[context - 1 - pos] := 0\n return free\n}"
    lane, wider = (compile_text(tmp_path, text, target="numpy", context=context) for context in (4, 6))
    saved(lane, [0, 0], tmp_path / "s")
    assert lane.restore(tmp_path / "s").state["free"].tolist() == [1, 1, 0, 0]
    with pytest.raises(lanec.Error, match="the `context` and `lora_rank` that saved it"):
        wider.restore(tmp_path / "s")


def test_damaged_and_foreign_files_are_refused(llama_file, tmp_path):
    lane, data, path = small_lane("attention"), llama_file.read_bytes(), tmp_path / "bad"
    flipped = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in range(0, len(data), 97)]
    for bad in [b"", data[:-1], data[:100], data + b"x", *flipped]:
        path.write_bytes(bad)
        with pytest.raises(lanec.Error, match=r"damaged|not a saved sequence|version"):
            lane.restore(path)
    save_file(load_file(llama_file), path, {"format": "lanec-sequence", "version": "2"})
    refusals = [(path, "has version 2"), (FOLDER / "llama/model.safetensors", "not a saved"), (tmp_path, "no file")]
    for place, message in [*refusals, (None, "cannot be None")]:
        with pytest.raises(lanec.Error, match=message):
            lane.restore(place)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda saved: saved["weights"].update(tensors=None), "no valid `weights`"),
        (lambda saved: saved["stretches"][0].update(pos="0"), "no valid `stretches`"),
        (lambda saved: saved.update(config=json.loads("[" * 99 + "]" * 99)), "nested too deeply"),
        (lambda saved: saved["stretches"].pop(0), "lacks its past"),
        (lambda saved: saved["stretches"][1].update(floor=None), "present state"),
        (lambda saved: saved["stretches"][1].update(pos=-1), "do not follow from the 2 tokens"),
        (lambda saved: saved["stretches"][1].update(floor=3), "do not follow"),
        (lambda saved: saved["stretches"][0]["calls"][0].update(at=0), "`tick` has the wrong position"),
        (lambda saved: saved["stretches"][0]["calls"][1].update(at=None), "`decode` has the wrong position"),
        (lambda saved: saved["stretches"][0]["calls"][0].update(args=2**62), "no tensor '0/call/0/1'"),
    ],
)
def test_a_manifest_with_a_right_checksum_is_still_checked(tmp_path, change, message):
    lane, path = compile_text(tmp_path, COUNTER, target="numpy", context=8), tmp_path / "s"
    sequence = lane.sequence()
    sequence.call("tick", 1)
    sequence.prefill([1, 2])
    sequence.save(path)
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    manifest = json.loads(metadata["manifest"])
    change(manifest)
    write(path, metadata, json.dumps(manifest), load_file(path))
    with pytest.raises(lanec.Error, match=message):
        lane.restore(path)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    sequence = saved(small_lane("attention"), [1], tmp_path / "s")
    old = (tmp_path / "s").read_bytes()
    sequence.decode(2)

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(lanec.Error, match="No space left"):
        sequence.save(tmp_path / "s")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("s", old)]
    for place in (tmp_path, tmp_path / "absent" / "s"):
        with pytest.raises(lanec.Error, match="cannot write"):
            sequence.save(place)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664])
def test_saving_over_a_file_keeps_its_mode(tmp_path, mode):
    sequence = saved(small_lane("attention"), [1], tmp_path / "s")
    (tmp_path / "s").chmod(mode)
    group = 1 if os.geteuid() == 0 else os.getegid()
    os.chown(tmp_path / "s", -1, group)
    sequence.save(tmp_path / "s")
    assert ((tmp_path / "s").stat().st_mode & 0o777, (tmp_path / "s").stat().st_gid) == (mode, group)


def test_statements_after_a_hash_between_single_quotes_count(tmp_path):
    text = "step decode(token, pos) { return len(['#']) + token * %d }"
    saved(compile_text(tmp_path, text % 1, target="numpy"), [1], tmp_path / "s")
    with pytest.raises(lanec.Error, match="another program"):
        compile_text(tmp_path, text % 2, target="numpy").restore(tmp_path / "s")


def test_a_file_whose_digest_covers_another_install_opens_if_its_calls_give_its_state(tmp_path):
    def lane(decay):
        (tmp_path / "own.step").write_text(f"""
            use "nn.step"
            tensor e[2]
            tensor total[2]
            step decode(token, pos) {{
              total := total * {decay} + silu(e * token)
              return total
            }}
        """)
        return lanec.compile(tmp_path / "own.step", weights={"e": np.ones(2, "f4")}, target="numpy")

    path = VERSION_1.with_name("version-1-two-installs.safetensors")  # of the tokens 1, 2 and 3; never made again
    total = sum(0.5 ** (3 - token) * token / (1 + np.exp(-token)) for token in (1, 2, 3))
    np.testing.assert_allclose(lane(0.5).restore(path).decode(0), total * 0.5, rtol=1e-6)
    with pytest.raises(lanec.Error, match="same_program=True"):
        lane(0.25).restore(path)
    np.testing.assert_allclose(lane(0.25).restore(path, same_program=True).decode(0), total * 0.25, rtol=1e-6)


def test_a_file_from_an_earlier_reading_of_a_gguf_opens_with_todays(tmp_path):
    scaling = {"type": "yarn", "factor": 2.0, "original_context_length": 32, "yarn_attn_factor": 0.75}
    weights = gguf_with(tmp_path / "w.gguf", "llama", {f"{{arch}}.rope.scaling.{key}": x for key, x in scaling.items()})
    path = VERSION_1.with_name("version-1-yarn.safetensors")  # of the tokens 1 to 6; never made again
    lane = llama_from(weights)
    np.testing.assert_array_equal(lane.restore(path).decode(7), lane.sequence().prefill(range(1, 8)))
    with pytest.raises(lanec.Error, match="another config: `rms_norm_eps`"):
        llama_from(weights, config={"rms_norm_eps": 0.5}).restore(path)


def q3_k_lane(folder, step=7):
    blocks = (np.arange(16 * 110) * step % 251).astype(np.uint8).reshape(16, 110)
    blocks[:, 108:] = np.float16([1e-3]).view(np.uint8)
    writer = gguf.GGUFWriter(folder / "q3_k.gguf", "own")
    writer.add_tensor("w", blocks, raw_dtype=gguf.GGMLQuantizationType.Q3_K)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    text = "tensor w[16, 256]\ntensor s[256]\nstep decode(token, pos) {\n s := s / 2 + w[token]\n return w @ s\n}\n"
    (folder / "q3_k.step").write_text(text)
    return lanec.compile(folder / "q3_k.step", weights=folder / "q3_k.gguf", target="numpy", context=8)


def test_a_sequence_that_knew_a_small_gguf_type_as_q8_0_opens(tmp_path):
    path, lane = VERSION_1.with_name("version-1-q3_k.safetensors"), q3_k_lane(tmp_path)
    wanted = lane.sequence().prefill([3, 1, 4, 1])
    np.testing.assert_allclose(lane.restore(path).decode(1), wanted, atol=0.01 * np.abs(wanted).max())
    with pytest.raises(lanec.Error, match="other weights"):
        q3_k_lane(tmp_path, step=11).restore(path)
