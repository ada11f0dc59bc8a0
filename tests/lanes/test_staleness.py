"""Whatever a result depends on is part of the keys under which it is kept."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import lanec
from lanec.base import cache, keys
from lanec.weights import files

pytestmark = pytest.mark.slow

PROGRAM = """
tensor w[16, 16]
tensor e[16]
step decode(token, pos) { return w @ (e + token) * sum(f32(config.gains ?? [1])) }
"""


def arrays(value):
    return {"w": np.full((16, 16), value, "f4"), "e": np.full(16, value, "f4")}


def deploy(folder, value, in_place=False):
    """As a reproducible archive leaves a file: with a fixed mtime."""
    path = folder / "model.safetensors"
    save_file(arrays(value), folder / "new")
    if in_place:
        path.write_bytes((folder / "new").read_bytes())
    else:
        (folder / "new").replace(path)
    os.utime(path, (1, 1))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "m").mkdir()
    deploy(tmp_path / "m", 1)
    (tmp_path / "p.step").write_text(PROGRAM)
    return tmp_path / "m"


def lane_of(folder, weights=None, **options):
    return lanec.compile(folder.with_name("p.step"), weights=weights or folder, threads=1, **options)


def first_logit(folder, **options):
    return lane_of(folder, **options).sequence().decode(0)[0]


@pytest.mark.parametrize("how", ["renamed over", "written in place", "in an image without ctimes"])
def test_a_replaced_checkpoint_of_the_same_size_and_mtime(folder, how, monkeypatch):
    if "image" in how:
        monkeypatch.setattr(files, "version_of", lambda status: (status.st_size,))
    lane_of(folder).sequence().save(folder / "s")
    deploy(folder, 3, in_place="place" in how)
    assert (first_logit(folder), first_logit(folder, context=77)) == (144, 144)
    with pytest.raises(lanec.Error, match="other weights"):
        lane_of(folder).restore(folder / "s")


def test_a_change_between_the_samples(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(bytes(1 << 20))
    os.utime(path, (1, 1))
    before = files.File(path).stamp
    time.sleep(0.02)  # file times advance in ticks
    with path.open("r+b") as file:
        file.seek(files.SAMPLE_BYTES + 1)
        file.write(b"x")
    os.utime(path, (1, 1))
    assert files.File(path).stamp != before


def test_a_touched_or_moved_checkpoint_is_not_packed_again(folder):
    def packed(lane):
        return lane.backend.build.weights

    first = packed(lane_of(folder))
    os.utime(folder / "model.safetensors")
    assert packed(lane_of(folder, folder.rename(folder.with_name("moved")))) == first


def test_a_long_array_in_the_config_counts_whole(folder):
    gains = np.zeros(2000)  # its `repr` leaves out the middle
    for gain in (1, 2):
        gains[1000] = gain
        assert first_logit(folder, config={"gains": gains, "junk": object()}) == 16 * gain


def test_a_link_that_comes_to_lead_elsewhere(folder):
    folder.with_name("p.step").write_text('use "link.step"')
    for gain in (2, 3):
        folder.with_name(f"{gain}.step").write_text(PROGRAM.replace("[1]", f"[{gain}]"))
        folder.with_name("link.step").unlink(missing_ok=True)
        folder.with_name("link.step").symlink_to(f"{gain}.step")
        assert first_logit(folder) == 16 * gain


def test_a_matrix_that_is_computed_through_a_score_function(folder):
    text = """
        tensor w[16, 16]
        fn score(s, head, query_pos, key_pos) { return key_pos * GAIN }
        m = attention(zeros([16, 1, 1]), zeros([2, 1, 1]), reshape(w[:2] * f32([[0], [1]]), [2, 1, 16]), score = score)
        step decode(token, pos) { return m[:, 0] @ (w[0] + token) }
    """
    for gain in (50, -50):
        folder.with_name("p.step").write_text(text.replace("GAIN", f"({gain}.0)"))
        with pytest.warns(lanec.Notice, match="never reads"):
            assert round(first_logit(folder)) == 16 * (gain > 0)


@pytest.mark.parametrize("target", ["cpu", "numpy"])
def test_arrays_are_identified_as_they_were_compiled(folder, target):
    weights = arrays(1)
    sequence = lane_of(folder, weights, target=target).sequence()
    weights["w"] += 1
    assert sequence.decode(0)[0] == 16
    sequence.save(folder / "s")
    assert lane_of(folder, target=target).restore(folder / "s").pos == 1
    with pytest.raises(lanec.Error, match="other weights"):
        lane_of(folder, weights, target=target).restore(folder / "s")


@pytest.mark.parametrize("target", ["cpu", "numpy"])
def test_a_live_sequence_is_saved_without_its_checkpoint_or_the_build_cache(folder, target, monkeypatch):
    sequence, copy = lane_of(folder, target=target).sequence(), shutil.copytree(folder, folder.with_name("copy"))
    shutil.rmtree(folder)

    def full(*_):
        raise cache.CacheFull("no space")

    monkeypatch.setattr(cache, "entry", full)
    sequence.decode(1)
    sequence.save(folder.with_name("s"))
    assert lane_of(folder, copy, target="numpy").restore(folder.with_name("s")).pos == 1


def test_a_tensor_that_no_format_holds_may_stay_unread(folder):
    save_file(arrays(1) | {"seed": np.array([1 << 40])}, folder / "model.safetensors")
    with pytest.warns(lanec.Notice, match="never reads these weights: seed"):
        assert first_logit(folder) == 16


def test_two_installs_share_a_build_cache(folder):
    site = folder.with_name("site")
    shutil.copytree(keys.ROOT, site / "lanec")

    def packed_by_the_copy():
        code = f"import lanec; print(lanec.compile('p.step', weights={str(folder)!r}).backend.build.weights)"
        environment = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.check_output([sys.executable, "-c", code], cwd=folder.parent, env=environment, text=True)

    theirs, lane = packed_by_the_copy().strip(), lane_of(folder)
    assert lane.backend.build.weights == theirs
    lane.sequence().save(folder / "s")
    assert lane_of(folder, target="numpy").restore(folder / "s").pos == 0
    with (site / "lanec/ir/scalars.py").open("a") as file:
        file.write("# edited\n")
    assert packed_by_the_copy().strip() != theirs


def test_a_key_tells_apart_what_prints_alike():
    values = [1, 1.0, True, "1", b"1", [1], (1,), {1}, {1: None}, [[], 1], [[1]], ["a", "b"], ["ab"], Path("1"), None]
    values += [np.ones(1, "f4"), np.ones(1, "f8"), np.ones((1, 1), "f4"), 0.0, -0.0]
    assert len({keys.digest(value) for value in values}) == len(values)
    with pytest.raises(TypeError):
        keys.digest(object())
