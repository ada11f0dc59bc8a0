"""The folders import in one direction, and a wheel holds all of them."""

import ast
import re
import tomllib
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SETUPTOOLS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
MAY_IMPORT = {
    "ir": set(),
    "lang": {"ir"},
    "codegen": {"ir"},
    "lanes": {"ir", "lang", "codegen", "programs"},
    "programs": set(),
    "lanec": {"ir", "lang", "codegen", "lanes", "programs"},
}


def files_of(folder):
    paths = (ROOT / folder).rglob("*")
    return [path for path in paths if path.is_file() and "__pycache__" not in path.parts and path.name[0] != "."]


def package_of(path):
    parts = path.parent.relative_to(ROOT).parts
    return ".".join(parts if parts[0] == "lanec" else ("lanec", *parts))


def imported_folders(source, package):
    """Which of our folders a module imports, at any depth. A bare `import ir` is given as "bare ir"."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{base}.{alias.name}" for alias in node.names]
    folders = set()
    for first, second, *_ in (f"{name}.".split(".") for name in names):
        if first == "lanec":
            folders.add(second if second in MAY_IMPORT else "lanec")
        elif first in {*MAY_IMPORT, "bench", "tests"}:
            folders.add(f"bare {first}")
    return folders


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from lanec.lang.parser import parse", {"lang"}),
        ("from lanec import lanes, Error", {"lanes", "lanec"}),
        ("def f():\n    from ...codegen import cpu", {"codegen"}),
        ("from .. import graph\nimport numpy", {"ir"}),
        ("import lanes.text", {"bare lanes"}),
    ],
)
def test_every_spelling_of_an_import_is_seen(source, expected):
    assert imported_folders(source, "lanec.ir.passes") == expected


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_go_one_way(folder):
    modules = [path for path in files_of(folder) if path.suffix == ".py"]
    assert modules
    for path in modules:
        imported = imported_folders(path.read_text(encoding="utf-8"), package_of(path))
        assert imported <= {folder, *MAY_IMPORT[folder]}, path


def test_every_source_folder_is_a_listed_package():
    modules = [path for folder in MAY_IMPORT for path in files_of(folder) if path.suffix == ".py"]
    assert {package_of(path) for path in modules} == set(SETUPTOOLS["packages"])
    assert [path for path in modules if not path.with_name("__init__.py").exists()] == []


def test_every_data_file_is_packaged():
    files = [path for folder in MAY_IMPORT for path in files_of(folder)]
    packages = [path.parent for path in files if path.name == "__init__.py"]
    patterns = SETUPTOOLS["package-data"]["*"]
    packaged = {path for package in packages for pattern in patterns for path in package.glob(pattern)}
    assert [path for path in files if path.suffix != ".py" and path not in packaged] == []


def test_the_lock_file_names_only_pypi():
    hosts = set(re.findall(r"\w+://([^/\"]*)", (ROOT / "uv.lock").read_text()))
    assert hosts == {"pypi.org", "files.pythonhosted.org"}
