"""The folders import in one direction, and a checkout works as an installed package does."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

ROOT = Path(__file__).parent.parent


def lint_imports(folder):
    code = "import sys; from importlinter.cli import lint_imports; sys.exit(lint_imports(no_cache=True))"
    return subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)


def test_imports_keep_to_the_layers():
    result = lint_imports(ROOT)
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_cycle_that_only_type_checking_sees_is_found(tmp_path):
    shutil.copytree(ROOT / "lanec", tmp_path / "lanec", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    with (tmp_path / "lanec/ir/affine.py").open("a") as file:
        file.write("from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    from .graph import Tensor\n")
    assert "No cycle, at any depth BROKEN" in lint_imports(tmp_path).stdout


def test_no_cycle_passes_through_a_package_itself():
    """import-linter compares siblings, so it does not see a module that imports its own `__init__.py` and back."""
    graph = grimp.build_graph("lanec", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports) > 100


def test_a_checkout_runs_without_being_installed():
    libraries = os.pathsep.join(path for path in sys.path if path.endswith("site-packages"))
    command = [sys.executable, "-S", "-m", "lanec", "run", "--help"]  # -S: no .pth file
    subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": libraries}, check=True, capture_output=True)


def test_every_file_is_packaged():
    walked = os.walk(ROOT / "lanec", followlinks=True)
    files = [Path(folder, name) for folder, _, names in walked if "__pycache__" not in folder for name in names]
    packages = [path.parent for path in files if path.name == "__init__.py"]
    patterns = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-data"]["*"]
    packaged = {path for package in packages for pattern in ("*.py", *patterns) for path in package.glob(pattern)}
    assert [path for path in files if path not in packaged] == []


def test_the_lock_file_names_only_pypi():
    hosts = set(re.findall(r"\w+://([^/\"]*)", (ROOT / "uv.lock").read_text()))
    assert hosts == {"pypi.org", "files.pythonhosted.org"}
