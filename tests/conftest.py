import os
import shutil
import tempfile

import pytest


def pytest_configure(config):
    """Tests never touch the user's build cache, unless LANEC_CACHE names one. Parallel workers share theirs."""
    if "LANEC_CACHE" not in os.environ:
        folder = os.environ["LANEC_CACHE"] = tempfile.mkdtemp(prefix="lanec-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    if config.getoption("dist", None) == "load":
        config.option.dist = "loadfile"  # a file's tests share their lanes


@pytest.fixture(scope="module", autouse=True)
def automatic_target(request):
    """`auto` is the CPU but in the tests of GPU targets: the stand-in driver stays loaded once any has run."""
    from lanec.lanes import loading

    with pytest.MonkeyPatch.context() as patch:
        if not any(name in request.node.nodeid for name in ("cuda", "wgpu")):
            patch.setattr(loading, "automatic_target", lambda: loading.find_target("cpu"))
        yield
