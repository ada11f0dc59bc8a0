import os
import re
import shutil
import tempfile
from pathlib import Path

import pytest


class Ledger:
    """The tests that have passed. A later run takes all the others, those that could not be collected before too."""

    def __init__(self, path, writes):
        self.path, self.writes = path, writes
        self.passed = set(path.read_text().splitlines()) if path.exists() else set()

    def pytest_collection_modifyitems(self, config, items):
        done = {item for item in items if item.nodeid in self.passed and not item.get_closest_marker("sees_extras")}
        config.hook.pytest_deselected(items=list(done))
        items[:] = [item for item in items if item not in done]

    def pytest_runtest_logreport(self, report):
        if self.writes and report.when == "call" and report.passed:
            self.passed.add(report.nodeid)

    def pytest_sessionfinish(self):
        if self.writes:
            self.path.write_text("".join(f"{name}\n" for name in sorted(self.passed)))


def pytest_collection_modifyitems(config, items):
    """Slow tests run with `--slow`, or if their files are named. Emulating a GPU is always slow, and so is Ray."""
    if not config.getoption("slow") and config.args_source == pytest.Config.ArgsSource.TESTPATHS:
        for item in items:
            if item.get_closest_marker("slow") or re.search("cuda|wgpu|gpus|cluster", item.nodeid):
                item.add_marker(pytest.mark.skip("it is slow: give --slow"))


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="run the slow tests too")
    parser.addoption("--passed", type=Path, help="leave out the tests that this file lists, and add those that pass")


def pytest_configure(config):
    """Tests never touch the user's build cache, unless LANEC_CACHE names one. Parallel workers share theirs."""
    if "LANEC_CACHE" not in os.environ:
        folder = os.environ["LANEC_CACHE"] = tempfile.mkdtemp(prefix="lanec-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    os.environ.setdefault("LANEC_VERIFY", "1")
    if config.getoption("dist", None) == "load":
        config.option.dist = "loadfile"  # a file's tests share their lanes
    config.addinivalue_line("markers", "slow: it runs only with --slow, or if its file is named")
    config.addinivalue_line("markers", "sees_extras: it runs without the extras, but differently with them")
    if path := config.getoption("passed"):
        config.pluginmanager.register(Ledger(path, writes=not hasattr(config, "workerinput")))


@pytest.fixture(autouse=True)
def steady_drafts():
    """Drafts follow from timings. In tests, a drafted row costs a tenth of a forward pass, and all else nothing."""
    from lanec.lanes.engine import speculation

    timed = speculation.Speculation.timed

    def modelled(self, batch, _):
        timed(self, batch, 1e9 * (1 + sum(len(task.draft) for task in batch) / (9 + len(batch))))

    speculation._costs.clear()
    speculation.Speculation.timed = modelled
    yield timed
    speculation.Speculation.timed = timed


@pytest.fixture(scope="module", autouse=True)
def automatic_target(request):
    """`auto` is the CPU but in the tests of GPU targets: the stand-in driver stays loaded once any has run."""
    from lanec.lanes import loading

    with pytest.MonkeyPatch.context() as patch:
        if not any(name in request.node.nodeid for name in ("cuda", "wgpu")):
            patch.setattr(loading, "automatic_target", lambda: loading.find_target("cpu"))
        yield
