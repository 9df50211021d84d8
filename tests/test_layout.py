"""Rules for the package's source, which is read here and not imported."""

import ast
from collections import defaultdict
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "torch_tpu_bridge"


@pytest.fixture(scope="module")
def modules():
    """Each module's syntax tree, by its path in the package."""
    trees = {file.relative_to(PACKAGE).as_posix(): ast.parse(file.read_text()) for file in PACKAGE.rglob("*.py")}
    assert "__init__.py" in trees
    return trees


def classes(modules):
    """Each class with its file and line, also those inside functions and other classes."""
    for path, tree in modules.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                yield node, f"{path}:{node.lineno}"


def test_no_two_classes_share_a_name(modules):
    """A leading underscore does not make another name."""
    definitions = defaultdict(list)
    for node, location in classes(modules):
        definitions[node.name.lstrip("_")].append(location)
    shared = {name: locations for name, locations in definitions.items() if len(locations) > 1}
    assert not shared


def test_every_module_and_class_has_a_docstring(modules):
    missing = [path for path, tree in modules.items() if not ast.get_docstring(tree)]
    missing += [f"{location} {node.name}" for node, location in classes(modules) if not ast.get_docstring(node)]
    assert not missing, "\n".join(sorted(missing))
