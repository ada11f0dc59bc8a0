import pytest

pytest.importorskip("torch", reason="no `torch` extra")
