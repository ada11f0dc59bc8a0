"""Programs that are no file of the user's: source text, and those that come with a checkpoint."""

import json
import os

import numpy as np
import pytest
from mock_hub import mock_hub
from safetensors.numpy import save_file

import lanec
from lanec.cli import main
from lanec.lang.limits import MAX_FILE_BYTES

MAIN = """use "parts/gain.step"
tensor embed[config.vocab_size, 4]
step decode(token, pos) {
  tensor total[4]
  total := total + embed[token]
  return embed @ (GAIN * total)
}
"""
GAIN = 'use "nn.step"\nGAIN = 2\n'
EMBED = np.arange(32, dtype="f4").reshape(8, 4) / 8
CONFIG = {"vocab_size": 8, "lanec_program": ["main.step", "parts/gain.step"]}


def write(folder, **changes):
    files = {"config.json": json.dumps(CONFIG | changes), "main.step": MAIN, "parts/gain.step": GAIN}
    (folder / "parts").mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)
    save_file({"embed": EMBED}, folder / "model.safetensors")
    return folder


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "model")


def gain_of(program=None, target="numpy", **arguments):
    with lanec.compile(program, target=target, **arguments) as lane:
        return (lane.sequence().decode(1) / (EMBED @ EMBED[1])).mean()


def test_text_uses_files_of_the_working_folder_and_the_cache_follows_both(folder, monkeypatch):
    monkeypatch.chdir(folder)
    assert gain_of(MAIN, "cpu", weights=folder) == 2
    assert gain_of(MAIN.replace('gain.step"', 'gain.step"\nGAIN = 5'), "cpu", weights=folder) == 5
    (folder / "parts/gain.step").write_text("GAIN = 5")
    assert gain_of("\ufeff" + MAIN.replace("\n", "\r\n"), weights=folder) == gain_of(MAIN, "cpu", weights=folder) == 5


def test_errors_show_the_lines_of_the_text():
    with pytest.raises(lanec.Error, match=r"<text>:3:10\n 3│   return tokn\n"):
        lanec.lift("\nstep decode(token, pos) {\n  return tokn\n}")
    assert list(lanec.lift("step twice(x) { return 2 * x }")) == ["twice"]
    with pytest.raises(lanec.Error, match=r"there is no program `my model.step`"):
        lanec.lift("my model.step")
    with pytest.raises(lanec.Error, match="too large for a program"):
        lanec.lift("\n" * (MAX_FILE_BYTES + 1))


def test_a_saved_sequence_goes_by_the_words_wherever_they_are_held(folder, monkeypatch, tmp_path):
    monkeypatch.chdir(folder)
    (sequence := lanec.compile("main.step", weights=folder, target="numpy").sequence()).prefill([1, 2])
    sequence.save(saved := tmp_path / "saved")
    for program in (None, MAIN + "# a comment"):
        restored = lanec.compile(program, weights=folder, target="numpy").restore(saved)
        np.testing.assert_array_equal(restored.state["total"], EMBED[1] + EMBED[2])
    with pytest.raises(lanec.Error, match="saved from another program"):
        lanec.compile(MAIN.replace("total +", "total -"), weights=folder, target="numpy").restore(saved)
    (folder / "parts/gain.step").write_text("GAIN = 5")
    with pytest.raises(lanec.Error, match="saved from another program"):
        lanec.compile(weights=folder, target="numpy").restore(saved)


def test_a_folder_has_its_program_and_a_named_one_wins(folder, tmp_path):
    assert gain_of(target="cpu", weights=folder) == gain_of(weights=folder / "model.safetensors") == 2
    (folder / "parts/gain.step").write_text("GAIN = 5")
    assert gain_of(target="cpu", weights=folder) == 5
    (folder / "main.step").unlink()
    assert gain_of(write(tmp_path / "other") / "main.step", weights=folder) == 2
    with pytest.raises(lanec.Error, match=r"lacks `main.step`"):
        gain_of(weights=folder)


def test_a_hub_id_has_its_program(folder, tmp_path, monkeypatch, capsys):
    with mock_hub(tmp_path / "cache", monkeypatch) as hub:
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.*")}
        hub.revisions["main"] = files | {"unlisted.step": b""}
        assert main(["check", "--weights", "a/b"]) == 0 and "main.step: ok" in capsys.readouterr().out
        assert sorted(hub.downloaded) == ["config.json", "main.step", "parts/gain.step"]
        assert gain_of(weights="a/b") == 2
        hub.requests.clear()
        assert gain_of(weights="a/b") == 2 and not hub.requests
    (snapshot,) = tmp_path.glob("cache/*/snapshots/*")
    assert (snapshot / "main.step").is_symlink() and gain_of(weights=snapshot) == 2


@pytest.mark.parametrize(
    "name", ["../secret.step", "{outside}/secret.step", "unlisted.step", "../lang/prelude.step", "gguf.json"]
)
def test_use_reaches_only_listed_and_bundled_files(folder, tmp_path, monkeypatch, name):
    monkeypatch.chdir(folder)
    for path in (tmp_path / "secret.step", folder / "unlisted.step"):
        path.write_text("GAIN = 7")
    (folder / "main.step").write_text(MAIN.replace("parts/gain.step", name.format(outside=tmp_path)))
    with pytest.raises(lanec.Error, match="among the checkpoint's program files"):
        gain_of(weights=folder)


@pytest.mark.parametrize(
    "listed",
    [
        ["../secret.step"],
        ["/secret.step"],
        ["a/../../b.step"],
        ["..\\b.step"],
        ["config.json"],
        [1],
        [],
        "../nn",
        ["a.step"] * 65,
    ],
)
def test_the_list_names_only_files_in_the_folder(tmp_path, listed):
    with pytest.raises(lanec.Error, match="`lanec_program`"):
        gain_of(weights=write(tmp_path, lanec_program=listed))


def test_links_and_special_files(folder, tmp_path):
    gain = folder / "parts/gain.step"
    gain.rename(folder / "moved")
    gain.symlink_to("../moved")
    (tmp_path / "link").symlink_to(folder)
    assert gain_of(weights=tmp_path / "link") == 2
    gain.unlink()
    os.mkfifo(gain)
    with pytest.raises(lanec.Error, match="not a regular file"):
        gain_of(weights=folder)
    (folder / "parts").rename(tmp_path / "elsewhere")
    (folder / "parts").symlink_to(write(tmp_path / "other") / "parts")
    with pytest.raises(lanec.Error, match="leads out of the checkpoint"):
        gain_of(weights=folder)


def test_a_folder_that_looks_like_the_cache_gains_nothing(tmp_path):
    snapshot = write(tmp_path / "clone/snapshots/x")
    (tmp_path / "clone/blobs").symlink_to(write(tmp_path / "other"))
    (snapshot / "main.step").unlink()
    (snapshot / "main.step").symlink_to("../../blobs/main.step")
    with pytest.raises(lanec.Error, match="leads out of the checkpoint"):
        gain_of(weights=snapshot)


def test_a_large_file_is_refused(folder):
    os.truncate(folder / "main.step", 1 << 34)
    with pytest.raises(lanec.Error, match="too large for a program"):
        gain_of(weights=folder)


def test_names_and_strings_stay_text_in_generated_code(tmp_path):
    code = "*/ #error ran /* ??/"
    text = f"layer part(name, E, token) {{\n  tensor calls[1]\n  calls := calls + 1  # {code}\\\n"
    text += f'  assert token != 7, "{code}"\n  return calls * E[token]\n}}\n'
    text = MAIN.replace("embed[token]", f'part("{code}", embed, token)').replace("step decode", text + "step decode")
    name = 'x*/ #error "ran" /*.step'
    (path := write(tmp_path, lanec_program=[name, "parts/gain.step"]) / name).parent.mkdir(parents=True)
    path.write_text(text.replace("parts/", "../../parts/"))
    assert gain_of(target="cpu", weights=tmp_path) == 2


@pytest.mark.parametrize("kind", ["float32", "float64", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_torch_tensors(kind):
    torch = pytest.importorskip("torch")
    stored = torch.nn.Parameter(torch.from_numpy(EMBED.T.copy()).to(getattr(torch, kind))).T
    assert stored.requires_grad and not stored.is_contiguous()
    text = "tensor embed[8, 4]\nstep decode(token, pos) { return embed @ embed[token] }"
    values = stored.detach().float().numpy()
    for name in ("embed", "_orig_mod.embed"):  # as a compiled module's state dict has it
        lane = lanec.compile(text, weights={name: stored}, target="numpy")
        np.testing.assert_array_equal(lane.sequence().decode(3), values @ values[3])
    with pytest.raises(lanec.Error, match="the weight `embed` is not an array"):
        lanec.compile(text, weights={"embed": stored.to("meta")})
