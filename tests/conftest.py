import os
import shutil
import tempfile


def pytest_configure(config):
    """Tests never touch the user's build cache, unless LANEC_CACHE names one. Parallel workers share theirs."""
    if "LANEC_CACHE" not in os.environ:
        folder = os.environ["LANEC_CACHE"] = tempfile.mkdtemp(prefix="lanec-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    if config.getoption("dist", None) == "load":
        config.option.dist = "loadfile"  # a file's tests share their lanes
