"""run, bench, profile, perplexity and doctor, and what all commands share."""

import inspect
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from goldens import FOLDER, expected

import lanec
from lanec.cli.app import commands
from lanec.cli.flags import Flags

FIXTURES = Path(__file__).parents[1] / "weights" / "fixtures"
TEXT_MODEL = ("--weights", FIXTURES / "llama", "--context", 128)
GOLDEN = ("--weights", FOLDER / "llama", "--cache", "f32", "--context", 48)
PYTHON_ONLY = {"capture", "stream", "device_results", "edit", "edit_positions"}


@pytest.fixture(scope="module")
def lane():
    return lanec.compile(weights=FIXTURES / "llama", context=128)


def generated(lane, prompt, count=6, **options):
    generation = lane.generate(prompt, count, **{"temperature": 0} | options)
    list(generation)
    return generation


def pipe(monkeypatch, data, terminal=False):
    stream = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8")
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stdin", stream)


def listed(tokens):
    return ",".join(map(str, tokens))


def test_run_chooses_the_token_that_transformers_does(cli):
    tokens, logits = expected("llama")
    done = cli("run", *GOLDEN, "--tokens", listed(tokens), "-n", 1, "--ignore-end")
    assert done.out == f"{logits[-1].argmax()}\n"
    assert "40 prompt tokens" in done.err


@pytest.mark.parametrize("raw", [False, True])
def test_run_gives_what_the_api_gives(cli, lane, raw):
    wanted = generated(lane, "hello there", raw=raw)
    arguments = ("run", *TEXT_MODEL, "--prompt", "hello there", "-n", 6, *["--raw"] * raw)
    result = cli.json(*arguments)
    assert (result["text"], result["tokens"]) == (wanted.text, wanted.tokens)
    assert result["prompt_tokens"] == len(lane.encode("hello there", raw))
    assert cli(*arguments).out == wanted.text + "\n"


def test_sampling_flags_reach_the_sampler(cli, lane):
    wanted = generated(lane, [5, 6], temperature=3, top_k=50, seed=7).tokens
    flags = ("--temperature", 3, "--top-k", 50, "--seed", 7)
    assert cli.json("run", *TEXT_MODEL, "--tokens", "[5, 6]", "-n", 6, *flags)["tokens"] == wanted
    assert wanted != generated(lane, [5, 6]).tokens


@pytest.mark.parametrize(
    "saved",
    [
        *("café\r\nhello\r\n".encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16")),
        "cafe\u0301\rhello".encode(),
        "café\nhello\n\n \t\n".encode(),
    ],
)
def test_a_prompt_reads_the_same_however_it_was_saved(cli, lane, monkeypatch, tmp_path, saved):
    (tmp_path / "prompt.txt").write_bytes(saved)
    for flags in ([], ["--file", "-"], ["--file", tmp_path / "prompt.txt"]):
        pipe(monkeypatch, saved)
        result = cli.json("run", *TEXT_MODEL, "-n", 6, *flags)
        assert result["tokens"] == generated(lane, "café\nhello").tokens
        assert result["prompt_tokens"] == len(lane.encode("café\nhello"))


def test_a_chat_remembers_until_it_is_cleared(cli, lane, monkeypatch):
    pipe(monkeypatch, b"hello\nmore\n/clear\nhello\n", terminal=True)
    first = generated(lane, "hello").text
    turns = [("user", "hello"), ("assistant", first), ("user", "more")]
    second = generated(lane, [{"role": role, "content": text} for role, text in turns]).text
    assert cli("run", *TEXT_MODEL, "-n", 6).out == f"{first}\n{second}\n{first}\n"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", "--prompt", "a"], "needs `--weights`"),
        (["run", "model.gguf", "--prompt", "a"], "write `--weights model.gguf`"),
        (["run", *GOLDEN, "Why is it so?"], "give text with `--prompt`"),
        (["run", *GOLDEN, "--prompt", "a", "--tokens", "1"], "both"),
        (["run", *GOLDEN, "--file", os.devnull], "there is no prompt in"),
        (["transcribe", "a.wav", "b.wav", *GOLDEN], "one recording"),
        (["check", *GOLDEN, "--config", "~no such user/c.json"], "c.json"),
        (["check", *GOLDEN, "--config", ""], "`--config` is empty"),
        (["graph", *GOLDEN, "--svg", "~no such user/g.svg"], "cannot write"),
        (["run", *GOLDEN, "--tokens", "1,x"], "`x`, which is not a token id"),
        (["run", *GOLDEN, "--tokens", "1,900"], "900"),
        (["run", *GOLDEN, "--tokens", listed([1] * 60)], "48"),
        (["run", *GOLDEN, "--prompt", "a"], "tokenizer"),
        (["run", *GOLDEN, "--tokens", "1", "--temperature", "-1"], "temperature"),
        (["run", "lama", *GOLDEN, "--tokens", "1"], "llama"),
        (["bench", *GOLDEN, "--quant", "q8"], "q8_0"),
        (["bench", *GOLDEN, "--target", "gpu"], "no `gpu` target"),
        (["bench", *GOLDEN, "--threads", "0"], "`threads` cannot be 0"),
        (["bench", *GOLDEN, "--prefill", "0", "--decode", "0"], "nothing to measure"),
        (["bench", *GOLDEN, "--prefetch", "some"], "or `off`"),
        (["bench", *GOLDEN, "--memory", "lots"], "`memory` cannot be"),
        (["check", *GOLDEN, "--lora-rank", "0"], "`lora_rank` cannot be 0"),
        (["check", *GOLDEN, "--set", "depth"], "KEY=VALUE"),
        (["check", *GOLDEN, "--config", "{'a': 1}"], "not valid JSON"),
        (["check", *GOLDEN, "--config", "absent.json"], "absent.json"),
        (["profile", *GOLDEN, "--target", "numpy"], "cannot time"),
        (["profile", *GOLDEN, "--capture", "model.norm.retrun"], "did you mean `model.norm.return`"),
        (["profile", *GOLDEN, "--tokens", "1"], "go with `--capture`"),
        (["perplexity", *TEXT_MODEL, "--file", "absent.txt"], "cannot read `absent.txt`"),
        (["doctor", "--target", "gpu"], "no `gpu` target"),
    ],
)
def test_a_mistake_gets_a_message(cli, arguments, words):
    message = cli.refuses(*arguments)
    assert "error: " in message and words in message


def test_flags_that_change_nothing_get_a_note(cli):
    notes = cli("run", *GOLDEN, "--tokens", 1, "-n", 1, "--top-p", 0.5, "--set", "hiden_size=8").err
    assert "unless `--temperature`" in notes and "did you mean `hidden_size`" in notes
    assert "note" not in cli("run", *GOLDEN, "--tokens", 1, "-n", 1, "--top-p", 0.5, "--temperature", 1).err


def test_settings_are_read_as_people_type_them():
    flags = Flags(config='\ufeff{"a": 1}\r', settings=["b=FALSE", "c = silu", "d=None"], without=["pack, fold,"])
    assert flags.arguments()["config"] == {"a": 1, "b": False, "c": "silu", "d": None}
    assert flags.arguments()["without"] == ["pack", "fold"]


def test_each_argument_of_compile_is_a_flag_of_each_command():
    wanted = set(inspect.signature(lanec.compile).parameters) - PYTHON_ONLY
    assert set(Flags().arguments()) == wanted
    for name, command in commands().commands.items():
        assert name in ("cache", "lsp") or wanted <= {parameter.name for parameter in command.params}, name


def test_the_manual_has_every_command_and_flag():
    text = "".join(page.read_text() for page in (Path(__file__).parents[2] / "docs").glob("*.md"))
    for name, command in commands().commands.items():
        flags = [[*each.opts, *each.secondary_opts] for each in command.params if each.opts[0].startswith("-")]
        assert f"lanec {name}" in text
        assert [names for names in flags if not any(flag in text for flag in names)] == [], name


def test_a_process_with_an_ascii_terminal_reports_an_error_plainly():
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run([sys.executable, "-m", "lanec", "check", "llama"], capture_output=True, env=environment)
    assert (done.returncode, done.stdout) == (1, b"")
    assert done.stderr.startswith(b"error: the config has no key `hidden_size`\n  -- llama.step:")


def test_bench_counts_the_weights_and_fits_the_context(cli):
    done = cli("bench", *GOLDEN, "--decode", 4, "--depth", 8, "--repeat", 2, "--json")
    result = json.loads(done.out)
    layer = 32 * (32 + 16 + 16 + 32) + 3 * 32 * 48
    rows = 2 * (32 + 16 + 16 + 32 + 48 + 48 + 32) + 67
    assert result["bytes_per_token"] == 1.5 * (2 * layer + 67 * 32) + 4 * rows  # 12 bits, and the panels' headers
    assert result["macs_per_token"] == layer + 32 * (16 + 16)  # of the last layer, only keys and values
    assert (result["tokens"], result["depth"]) == ({"prefill": 40, "decode": 4}, 8)
    assert result["prefill"] == pytest.approx(np.median(result["samples"]["prefill"]))
    assert "`prefill` is cut from 512 to 40" in done.err
    assert "tokens/s" in cli("bench", *GOLDEN, "--prefill", 0, "--decode", 2).out


def test_profile_accounts_for_all_the_time(cli, small_probe):
    result = cli.json("profile", *GOLDEN, "--prefill", 16, "--decode", 4)
    for phase in (result["prefill"], result["decode"]):
        kernels = sum(row["seconds"] for row in phase["kernels"])
        assert 0 < kernels < phase["seconds"]
        assert kernels + phase["waiting_seconds"] + phase["python_seconds"] == pytest.approx(phase["seconds"])
        assert sum(row["seconds"] for row in phase["lines"]) == pytest.approx(kernels)
        assert any("attention(" in row["source"] and row["line"].startswith("nn.step:") for row in phase["lines"])
    assert result["decode"]["macs"] == 2 * (32 * 96 + 3 * 32 * 48) + 67 * 32


def test_a_target_without_timers_still_has_totals_and_bytes(cli, small_probe, monkeypatch):
    arguments = ("profile", *GOLDEN, "--prefill", 0, "--decode", 2)
    timed = cli.json(*arguments)["decode"]
    monkeypatch.setattr("lanec.tools.profile.TimesLaunches", type("Unoffered", (), {}))
    untimed = cli.json(*arguments)["decode"]
    assert untimed["seconds"] > 0 and {row["seconds"] for row in untimed["lines"]} == {None}
    assert {x["line"]: x["bytes"] for x in untimed["lines"]} == {x["line"]: x["bytes"] for x in timed["lines"]}
    assert "only the totals have a time" in cli(*arguments).err


def test_a_captured_hidden_state_leads_to_the_logits(cli, tmp_path):
    tokens, logits = expected("llama")
    flags = ("--capture", "model.norm.return", "--tokens", listed(tokens), "--prefill", 0, "--decode", 0)
    assert "model.norm.return" in cli("profile", *GOLDEN, *flags, "--out", tmp_path / "h.npz").out
    head = lanec.weights.checkpoint.open_checkpoint(FOLDER / "llama").tensors["model.embed_tokens.weight"]
    with np.load(tmp_path / "h.npz") as arrays:
        np.testing.assert_allclose(head.values() @ arrays["model.norm.return"], logits[-1], atol=1e-4)


@pytest.fixture
def prose(tmp_path):
    path = tmp_path / "prose.txt"
    path.write_text("the quick brown fox jumps over the lazy dog, and " * 8)
    return path


def test_perplexity_scores_the_second_half_of_each_window(cli, lane, prose):
    losses = []
    for window in np.reshape(lane.tokenizer.encode(prose.read_text())[:32], (2, 16)):
        window[:1] = lane.tokenizer.encode("") or window[0]
        logits = lane.sequence().prefill(window, all_logits=True).astype(np.float64)
        losses += [np.log(np.exp(logits[pos]).sum()) - logits[pos, window[pos + 1]] for pos in range(8, 15)]
    result = cli.json("perplexity", *TEXT_MODEL, "--file", prose, "--window", 16, "--windows", 2)
    assert (result["tokens"], result["perplexity"]) == (14, pytest.approx(np.exp(np.mean(losses))))
    assert "too few for a window" in cli.refuses(
        "perplexity",
        *TEXT_MODEL[:2],
        "--file",
        __file__,
        "--window",
        1 << 14,
        "--context",
        1 << 14,
        "--target",
        "numpy",
    )


def test_coarser_weights_diverge_more(cli, prose):
    def divergence(*flags):
        return cli.json(
            "perplexity", *TEXT_MODEL, "--target", "numpy", "--file", prose, "--window", 16, "--windows", 1, *flags
        )["kl"]

    assert (
        0
        == divergence("--reference", FIXTURES / "llama")
        < divergence("--quant", "q8_0")
        < divergence("--quant", "q4_0")
    )


@pytest.mark.sees_extras
def test_doctor_measures_the_limits(cli, small_probe):
    result = cli.json("doctor", "--limits", "--threads", 1)
    assert result["ok"] and result["compiler"]["works"] and result["targets"]["cpu"]["works"]
    assert result["cache"]["folder"] == os.environ["LANEC_CACHE"]
    assert set(result["limits"]) == {"bandwidth", "f32", "int8"} and min(result["limits"].values()) > 0


def test_doctor_names_a_missing_compiler(cli, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    report = cli("doctor", "--target", "cpu", status=1).out
    assert "missing: " in report and "no-such-compiler" in report
    cli("doctor", "--target", "numpy")
