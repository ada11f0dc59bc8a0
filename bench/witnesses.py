"""Rewrites the table in docs/models.md that says what each bundled `model_type` was held against.

    python -m bench.witnesses

`tests/test_docs.py` fails while the table is stale. Each `# model_type:` line in `programs/` is a row, and each mark
comes from a file that a check leaves behind:

Tiny checkpoint   A golden: a folder under `tests/` with the reference's `expected.npz`, and a `config.json` of that
                  type. It is "swept" if `tests/programs/sweep.jsonl` has rows for it.
GGUF file         `CASE.gguf` beside the golden `CASE`, which the tests hold to the same results. It is "swept" if
                  `tests/programs/sweep_gguf.jsonl` has rows for it, which needs llama.cpp to run the file.
Trained model     A record in `bench/results.json` that has what `witness` gives, from a check that passed. For a model
                  that generates text, `python -m bench.agreement OWNER/NAME` writes one. Any other check adds
                  `witness(lane, name, passed)` to the record that it gives to `save_result`.
"""

import json
from pathlib import Path

import lanec
from lanec.lang.sources import BUNDLED, MODEL_TYPE

from .common import Record, load_results
from .report import DOCS, fill
from .tables import Results

TESTS = DOCS.with_name("tests")


def witness(lane: lanec.Lane, checkpoint: str, passed: bool) -> Record:
    """The part of a check's record that the table reads."""
    return {"checkpoint": checkpoint, "model_type": lane.config["model_type"], "passed": bool(passed)}


def goldens_by_type() -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    for expected in sorted(TESTS.rglob("expected.npz")):
        if (config := expected.with_name("config.json")).exists():
            found.setdefault(json.loads(config.read_text()).get("model_type"), []).append(expected.parent)
    return found


def swept_cases(record: str) -> set[str]:
    return {json.loads(line)[0] for line in (TESTS / "programs" / record).read_text().splitlines()}


def mark(kind: str, goldens: list[Path], swept: set[str]) -> str:
    """A sweep's case is named after its golden's folder or after its type."""
    if not goldens:
        return ""
    return "Yes, swept" if swept & {kind, *(golden.name for golden in goldens)} else "Yes"


def witnesses_table(results: Results) -> str:
    goldens, configs, ggufs = goldens_by_type(), swept_cases("sweep.jsonl"), swept_cases("sweep_gguf.jsonl")
    passed = [record for section in results.values() for record in section.values() if record.get("passed")]
    kinds = {kind for path in BUNDLED.glob("*.step") for kind in MODEL_TYPE.findall(path.read_text(encoding="utf-8"))}
    rows = [["`model_type`", "Tiny checkpoint", "GGUF file", "Trained model"], ["---"] * 4]
    for kind in sorted(kinds):
        own = goldens.get(kind, [])
        converted = [golden for golden in own if golden.with_name(f"{golden.name}.gguf").exists()]
        trained = sorted({record["checkpoint"] for record in passed if record.get("model_type") == kind})
        rows.append([f"`{kind}`", mark(kind, own, configs), mark(kind, converted, ggufs), ", ".join(trained)])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in rows)


def main() -> None:
    page = DOCS / "models.md"
    page.write_text(fill(page.read_text(encoding="utf-8"), load_results()), encoding="utf-8")


if __name__ == "__main__":
    main()
