"""A damaged saved sequence, with a checksum that fits, is restored on the CPU target, stepped and rolled back."""

import hashlib
import json
import tempfile
import warnings
from functools import cache
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import lanec

from .checkpoints import GOLDENS
from .damage import damage_safetensors, damaged_json, damaged_tensors, dumped

# Its state holds indices, which only their checks keep inside the tensors.
POINTERS = """
tensor seen[context]
tensor ring[8, 4]
tensor head[] : i32
tensor links[context] : i32

step tick(by : i32) {
  head := (head + by) % 8
}

step decode(token, pos) {
  seen[pos] := token + seen[links[maximum(pos - 1, 0)]]
  links[pos] := pos // 2
  ring[head] := f32(arange(4)) + token
  return f32(arange(16)) + sum(ring[head]) + sum(seen)
}
"""
SAMPLES = ("pointers", "llama", "mistral_window", "jamba")
CONTEXT, LENGTH = 320, 200


@cache
def sample(name):
    """A lane, and the metadata and tensors of a sequence that it saved."""
    with tempfile.TemporaryDirectory() as folder:
        path, program = Path(folder, "saved"), Path(folder, "pointers.step")
        program.write_text(POINTERS)
        options = {"target": "cpu", "context": CONTEXT, "threads": 1, "cache": "q8_0" if name == "llama" else "f32"}
        own = name == "pointers"
        lane = lanec.compile(program if own else None, weights="random" if own else GOLDENS / name, **options)
        sequence = lane.sequence()
        sequence.prefill(np.arange(LENGTH) % 16)
        if own:
            for _ in range(260):  # past a snapshot that forgets its calls
                sequence.call("tick", 3)
            sequence.call("decode", 1, 40)
            sequence.prefill([1, 2, 3])
        sequence.save(path)
        with safe_open(path, "numpy") as file:
            return lane, file.metadata(), load_file(path)


def write(path, metadata, manifest, tensors):
    """As docs/engine.md gives the format."""
    digest = hashlib.sha256(manifest.encode())
    tensors = {name: np.array(x, order="C") for name, x in tensors.items()}
    for name, x in sorted(tensors.items()):
        digest.update(json.dumps([name, x.dtype.name, x.shape]).encode() + x.tobytes())
    save_file(tensors, path, metadata | {"manifest": manifest, "sha256": digest.hexdigest()})


def case(random, scratch, samples=SAMPLES):
    lane, metadata, tensors = sample(random.choice(samples))
    manifest, path, roll = json.loads(metadata["manifest"]), scratch / "saved", random.random()
    if roll < 0.15:
        manifest = damaged_json(random, manifest)
    elif roll < 0.6:
        manifest["stretches"] = damaged_json(random, manifest["stretches"])
    if 0.5 < roll < 0.92:
        tensors = damaged_tensors(random, tensors)
    text = dumped(random, manifest)
    write(path, metadata, text[: random.randrange(len(text))] if roll > 0.99 else text, tensors)
    if 0.92 < roll < 0.99:
        damage_safetensors(random, path)
    with warnings.catch_warnings(), lane.restore(path) as sequence:
        warnings.simplefilter("ignore")
        for _ in range(3):
            assert 0 <= sequence.pos <= CONTEXT
            sequence.fork().prefill([1, 2])
            sequence.decode(3)
            sequence.rollback(random.choice([sequence.pos - 1, sequence.pos // 2, random.randrange(sequence.pos)]))
        sequence.save(path)
        assert lane.restore(path).pos == sequence.pos
