"""A short seeded run of the fuzzer of the language server's documents, and the documents that are sound."""

from threading import Event

import pytest
from goldens import EVERYTHING

from lanec.lang.sources import BUNDLED, PRELUDE
from lanec.tools.lsp.analysis import analyse
from lanec.tools.lsp.project import Project
from tests.fuzz.documents import case
from tests.fuzz.runner import RESULT, replay

pytestmark = pytest.mark.slow


def test_each_document_gets_its_answers():
    assert replay(case, range(12))[RESULT] > 9


def test_no_bundled_file_has_a_problem_without_a_config():
    project = Project({path: path.read_text() for path in [PRELUDE, *BUNDLED.glob("*.step")]})
    for path in project.texts:
        assert (analyse(project, path, Event()) if EVERYTHING else project.index(path)).problems == [], path
