"""The table of what each type was held against follows the evidence. test_docs.py fails if the page's copy is stale."""

import json

from bench import witnesses


def test_each_mark_needs_its_evidence(tmp_path, monkeypatch):
    monkeypatch.setattr(witnesses, "TESTS", tmp_path)
    programs = tmp_path / "programs"
    for case, kind in {"llama_yarn": "llama", "gpt2": "gpt2", "mamba": "mamba"}.items():
        (programs / case).mkdir(parents=True)
        (programs / case / "config.json").write_text(json.dumps({"model_type": kind}))
    for name in ("llama_yarn/expected.npz", "llama_yarn.gguf", "gpt2/expected.npz", "mamba.gguf", "sweep_gguf.jsonl"):
        (programs / name).touch()
    (programs / "sweep.jsonl").write_text('["llama_yarn",{},null]\n["mamba",{},null]\n')
    records = {
        "a": {"checkpoint": "owner/same", "model_type": "gpt2", "passed": True},
        "b": {"checkpoint": "owner/different", "model_type": "llama", "passed": False},
    }
    rows = witnesses.witnesses_table({"agreement": records}).splitlines()
    assert "| `llama` | Yes, swept | Yes |  |" in rows
    assert "| `gpt2` | Yes |  | owner/same |" in rows
    assert "| `mamba` |  |  |  |" in rows
