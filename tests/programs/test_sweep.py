"""lanec still gives what the references gave for the changed checkpoints of sweep.py and sweep_gguf.py."""

from collections import Counter

import numpy as np
import pytest
import swept
from goldens import EVERYTHING

import lanec


def thinned(rows, of_configs):
    """For speed, two results and two refusals for each key; of configs, also each model type's default."""
    seen = Counter()
    for case, changes, expected in rows:
        is_default = of_configs and swept.ABSENT in changes.values() and expected is not None
        keys = [*changes] if of_configs else [*changes][-1:]  # a GGUF's others keep clear of llama.cpp's departures
        kind = (swept.config_of(case)["model_type"] if is_default else expected is None), *keys
        seen[kind] += 1
        if seen[kind] <= (1 if is_default else 2):
            yield case, changes, expected


RECORD = swept.read_record(swept.RECORD)
EVERY = 1 if EVERYTHING else 4  # of the rows that are left
ROWS = list(thinned(RECORD, of_configs=True))[::EVERY]
GGUF_ROWS = list(thinned(swept.read_record(swept.GGUF_RECORD), of_configs=False))[::EVERY]


def faults(case, rows, checkpoint_with, tolerance):
    for _, changes, expected in (row for row in rows if row[0] == case):
        try:
            ours = swept.sample(swept.our_result(case, checkpoint_with(changes)))
        except lanec.Error as error:
            if expected is not None:
                yield f"{changes}: {error.diagnostic.message}"
            continue
        if expected is None:
            yield f"{changes} is no longer refused: sweep it again"
        elif not np.allclose(ours, expected, rtol=0, atol=tolerance):
            yield f"{changes}: {ours}, not {expected}"


def test_every_golden_has_been_swept():
    assert set(swept.CHECKPOINTS) == {row[0] for row in RECORD}, "run tests/programs/sweep.py on the new ones"


@pytest.mark.slow
@pytest.mark.parametrize("case", sorted({row[0] for row in ROWS}))
def test_a_changed_config_matches_transformers_or_is_refused(case, tmp_path):
    def checkpoint_with(changes):
        return swept.folder_with(tmp_path, swept.changed(swept.config_of(case), changes), case)

    assert not list(faults(case, ROWS, checkpoint_with, 1e-4))


@pytest.mark.slow
@pytest.mark.parametrize("case", sorted({row[0] for row in GGUF_ROWS}))
def test_a_changed_gguf_matches_llama_cpp_or_is_refused(case, tmp_path):
    def checkpoint_with(changes):
        return swept.gguf_with(tmp_path / "changed.gguf", case, changes)

    assert not list(faults(case, GGUF_ROWS, checkpoint_with, swept.gguf_tolerance(case)))
