"""Goldens with a draft, and the logits that transformers drafts with it."""

import shutil
import warnings
from pathlib import Path

import ml_dtypes  # noqa: F401  it gives NumPy bf16
import numpy as np
from goldens import CONTEXT, FOLDER, expected
from safetensors.numpy import load_file, save_file

import lanec

DRAFTS = Path(__file__).parents[1] / "programs" / "drafts"
CASES = sorted(path.parent.name for path in DRAFTS.glob("*/expected.npz"))


def draft_arguments(case, scratch, change=lambda tensors: tensors):
    """An assistant is a checkpoint of its own. Layers for multi-token prediction join the golden's tensors."""
    if (DRAFTS / case / "config.json").exists():
        return {"weights": FOLDER / case, "draft": DRAFTS / case}
    folder = scratch / case
    folder.mkdir()
    shutil.copy(FOLDER / case / "config.json", folder)
    own = change(load_file(DRAFTS / case / "model.safetensors"))
    save_file(load_file(FOLDER / case / "model.safetensors") | own, folder / "model.safetensors")
    return {"weights": folder}


def quiet_lane(program=None, **options):
    """Any notice is an error: a slow path, or a weight that is never read."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", lanec.Notice)
        return lanec.compile(program, **{"target": "cpu", "cache": "f32", "context": CONTEXT} | options)


def check_drafts(lane, case):
    """Drafts from several places of one sequence, each after a rollback. Logits too, if they are captured."""
    tokens, _ = expected(case)
    with np.load(DRAFTS / case / "expected.npz") as arrays, lane.sequence() as sequence:
        for start, logits in zip(arrays["starts"], arrays["logits"], strict=True):
            rejected = [] if lane.target == "numpy" else [3, 4]  # the interpreter would replay every token
            sequence.prefill([*tokens[sequence.pos : start], *rejected], all_logits=True)
            if rejected:
                sequence.rollback(start)
            assert sequence.draft(tokens[start], len(logits)) == logits.argmax(-1).tolist()
            for ours in sequence.captured.values():
                if ours.shape != logits.shape:  # only some clusters' tokens are scored
                    ours, logits = np.sort(ours), np.sort(logits)[:, -ours.shape[1] :]
                np.testing.assert_allclose(ours, logits, rtol=0, atol=1e-4)
    return sequence.captured
