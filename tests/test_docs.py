"""The README's program runs, and the pages' links and tables lead somewhere."""

import re
from pathlib import Path

import numpy as np
import pytest
from goldens import FOLDER, expected

import lanec
from bench import report
from bench.common import load_results

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_readmes_program_is_the_example_and_gives_the_logits_of_transformers():
    example = ROOT / "examples" / "short_llama.step"
    assert re.search(r"```step\n(.*?)```", PAGES[0].read_text(), re.DOTALL)[1] == example.read_text()
    tokens, logits = expected("llama")
    lane = lanec.compile(example, weights=FOLDER / "llama", cache="f32", context=48)
    np.testing.assert_allclose(lane.sequence().prefill(tokens, all_logits=True), logits, atol=1e-4)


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
