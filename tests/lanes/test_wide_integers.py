"""`i64` in checkpoints, arguments, batches and saved sequences."""

import hashlib

import numpy as np
import pytest
from compiling import compile_text
from safetensors.numpy import save_file

import lanec
from lanec.lanes.state.saved_file import read_file, write_file

HASH = """
tensor factors[2, 1]: i64 from "factor.{*}"
tensor hash[]: i64 = 2 ** 40
tensor hashes[context]: i64
step decode(token, pos) {
  hash := (hash ^ token) * factors[0, 0] + factors[1, 0]
  hashes[pos] := hash
  return f32(hashes[pos // 2] >> 48)[none]
}
step mix(salt: i64) { hash := hash ^ salt }
"""
PRIME = 0x100000001B3


def lane_with(folder, addend, target="cpu"):
    factors = {"factor.0": np.array([PRIME], np.int64), "factor.1": np.array([addend], np.uint64)}
    save_file(factors, folder / "model.safetensors")
    return compile_text(folder, HASH, folder, context=64, target=target, threads=1)


def hash_of(tokens, addend, value=2**40):
    for token in tokens:
        value = ((value ^ token) * PRIME + addend) % 2**64
    return value


def test_state_survives_prefill_rollback_and_a_saved_file(tmp_path):
    addend, tokens = 2**63 + 5, list(range(40))
    sequence = lane_with(tmp_path, addend).sequence()
    sequence.prefill(tokens)
    sequence.call("mix", -(2**62))
    sequence.prefill([1, 2])
    sequence.save(tmp_path / "saved")
    restored = lane_with(tmp_path, addend, "numpy").restore(tmp_path / "saved")
    restored.rollback(41)
    assert int(restored.state["hash"]) % 2**64 == hash_of([1], addend, hash_of(tokens, addend) ^ 3 << 62)
    assert int(restored.state["hashes"][35]) % 2**64 == hash_of(tokens[:36], addend)
    with pytest.raises(lanec.Error, match="fit in 64 bits"):
        sequence.call("mix", 2**63)


def test_weights_that_differ_only_in_large_integers_are_told_apart(tmp_path):
    lane_with(tmp_path, 2**50, "numpy").sequence().save(tmp_path / "saved")
    with pytest.raises(lanec.Error, match="other weights"):
        lane_with(tmp_path, 2**51, "numpy").restore(tmp_path / "saved")


def test_a_sequence_that_knew_only_the_small_integers_opens(tmp_path):
    """Version 1 of the format first left them out of a tensor's digest."""
    lane = lane_with(tmp_path, 2**50, "numpy")
    lane.sequence().save(tmp_path / "saved")
    manifest, tensors = read_file(tmp_path / "saved")
    digests = manifest["weights"]["tensors"]
    wide = [name for name, digest in digests.items() if len(digest) > 16]
    assert wide
    digests |= dict.fromkeys(wide, hashlib.sha256().hexdigest()[:16])
    write_file(tmp_path / "saved", manifest, dict(tensors))
    assert lane.restore(tmp_path / "saved").pos == 0
