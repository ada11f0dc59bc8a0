import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def build_cache(tmp_path_factory):
    """Tests never touch the user's build cache, unless LANEC_CACHE names one."""
    os.environ.setdefault("LANEC_CACHE", str(tmp_path_factory.mktemp("cache")))
