"""Rules for the source that no linter holds."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
USERS_EXTRAS = EXTRAS.keys() - {"dev", "bench"}
# These distributions only choose another, which holds the module.
MODULES_OF_METAPACKAGES = {"tensorrt_rtx": ["tensorrt-rtx"]}
# Debian's own Python runs this peer, with a package of Debian's.
SYSTEM_IMPORTS = {("tests/peers/laboratory_program.py", "hl7")}


def nodes_in(*folders):
    """Yield each node of each Python file's syntax tree, with the file. Stored files are kept as they were released."""
    for folder in folders:
        for path in sorted((ROOT / folder).rglob("*.py")):
            if not path.is_relative_to(ROOT / "tests/stored"):
                for node in ast.walk(ast.parse(path.read_text())):
                    yield path.relative_to(ROOT), node


def modules_imported_by(node):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [node.module]
    return []


@pytest.mark.parametrize(
    ("folders", "extras"),
    [(["cattctl"], USERS_EXTRAS), (["tests", "benchmarks", "examples"], EXTRAS.keys())],
    ids=["package", "development"],
)
def test_every_imported_package_is_declared(folders, extras):
    requirements = PROJECT["dependencies"] + [line for extra in extras for line in EXTRAS[extra]]
    declared = {canonicalize_name(Requirement(line).name) for line in requirements}
    providers = packages_distributions() | MODULES_OF_METAPACKAGES
    own = {"cattctl", *folders}
    undeclared = {}
    for path, node in nodes_in(*folders):
        for module in modules_imported_by(node):
            package = module.partition(".")[0]
            if package in own or package in sys.stdlib_module_names or (path.as_posix(), package) in SYSTEM_IMPORTS:
                continue
            if declared.isdisjoint(map(canonicalize_name, providers.get(package, [package]))):
                undeclared[package] = str(path)
    assert undeclared == {}
