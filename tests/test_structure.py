"""Data flows one way through the recommender's packages."""

import ast
import graphlib
import importlib.util
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def imports_by_module():
    """Those inside functions count too."""
    paths = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.glob("bipcl/**/*.py")}
    modules = {name.removesuffix(".__init__") for name in paths}
    imports = {}
    for name, path in paths.items():
        imported = imports[name.removesuffix(".__init__")] = set()
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
                imported |= {
                    f"{base}.{n.name}" if f"{base}.{n.name}" in modules else base for n in node.names
                } & modules
    return imports


def imports_by_package():
    imports = {}
    for module, imported in imports_by_module().items():
        package = ".".join(module.split(".")[:2])
        imports.setdefault(package, set()).update({".".join(name.split(".")[:2]) for name in imported} - {package})
    return imports


@pytest.mark.parametrize("imports", [imports_by_module, imports_by_package])
def test_no_import_cycle(imports):
    order = list(graphlib.TopologicalSorter(imports()).static_order())
    assert order.index("bipcl.errors") < order.index("bipcl.recommender")


def test_serving_is_a_leaf():
    assert {package for package, imported in imports_by_package().items() if "bipcl.serving" in imported} == {
        "bipcl.recommender"
    }


def test_private_names_of_torch_stand_in_one_file():
    private = re.compile(r"\b(torch|aten)(\.\w+)*\._[a-zA-Z]|^from torch\S* import _", re.MULTILINE)
    sources = [*ROOT.glob("bipcl/**/*.py"), *ROOT.glob("kernels/bipcl_kernels/**/*.py")]
    assert [path.name for path in sources if private.search(path.read_text("utf-8"))] == ["compat.py"]
