"""The README's program runs, and the pages' links and tables lead somewhere."""

import re
from pathlib import Path

import numpy as np
import pytest
from compiling import compile_text

from bench import report
from bench.common import load_results

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_readmes_program_runs_batched(tmp_path):
    text = re.search(r"```step\n(.*?)```", PAGES[0].read_text(), re.DOTALL)[1]
    config = {"hidden_size": 32, "vocab_size": 50, "num_hidden_layers": 2}
    cpu, interpreted = (compile_text(tmp_path, text, config=config, target=name) for name in ("cpu", "numpy"))
    assert not cpu.backend.notices
    np.testing.assert_allclose(cpu.sequence().prefill(range(9)), interpreted.sequence().prefill(range(9)), atol=1e-4)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_tables(page):
    text = page.read_text()
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", text, flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    assert report.fill(text, load_results()) == text, "run `python -m bench.report`"
