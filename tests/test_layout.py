"""The rules of CONTRIBUTING.md that a reader relies on."""

import ast
import re
from pathlib import Path

import pytest

import fastai_distmetrics

PACKAGE = Path(fastai_distmetrics.__file__).parent
MODULES = [path for path in PACKAGE.glob("*/*.py") if path.name != "__init__.py"]
FOLDERS = re.findall(r"(?m)^\| `(\w+)/` \|", (Path(__file__).parents[1] / "CONTRIBUTING.md").read_text())


def imported_folders(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level == 2:
            yield (node.module or node.names[0].name).partition(".")[0]
        elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith("fastai_distmetrics."):
            yield node.module.split(".")[1]


@pytest.mark.slow
def test_imports_point_only_up_the_table_of_folders():
    assert {path.parent.name for path in MODULES} == set(FOLDERS)
    for path in MODULES:
        allowed = ["old_exports", *FOLDERS[: FOLDERS.index(path.parent.name) + 1]]
        assert set(imported_folders(path)) <= set(allowed), path


def test_each_module_opens_with_a_paragraph_on_its_job():
    assert not [path.name for path in MODULES if "\n\n" not in ast.get_docstring(ast.parse(path.read_text()))]
