"""Each system and each control is named only in its own files, and imports have no cycle."""

import ast
import collections
import graphlib
import re
from fnmatch import fnmatch
from pathlib import Path

import grimp
import pytest

from ufc_jax.ufc_bert.controls.builtin import list_enabled_controls

PACKAGE = Path(__file__).parents[1] / "ufc_jax"
SOURCES = {str(path.relative_to(PACKAGE)): path.read_text() for path in PACKAGE.rglob("*.py")}

SYSTEM_PATTERNS = {
    "ufc_bert": r"ufc.?bert|[pm]nag|autoregressive",
    "gans": r"(?<![a-z])gans?(?![a-z])|stackgan|attngan|dm.?gan|damsm",
    "vqgan": r"vqgan|fsq",
    "victr": r"victr",
}
GENERATORS = ("ufc_bert", "gans")  # which depend on the other two systems
# The list of stages, the public exports, and the stored keys of old formats.
SYSTEM_EXEMPTIONS = ("pipeline/stages.py", "config.py", "figures.py", "storage/migrations.py")

# `image` and `keep` are left out: they are also a dataset column and the values of settings.
# `sampler` and `guidance` are options of `evaluate` too. The import test covers all four.
CONTROL_PATTERNS = {
    "references": r"(?<!resolve_)references|reference_(grid|count|table)|^'reference'$",
    "mask": r"^'mask'$",
    "strength": r"strength",
    "extend": r"^'extend'$|outpaint",
    "negative": r"^'negative(_?prompt)?'$",
    "guide": r"guide(?!d)|sketch",
    "scene_graph": r"^'scene_graph'$",
}
CONTROL_EXEMPTIONS = {
    "references": [
        "contracts/model.py",  # a positional parameter of the public `generate`
        "figures.py",  # the public `references_sheet`
        # The paper's input sequence reserves length and position embeddings for references.
        *(f"ufc_bert/{name}.py" for name in ("capacity", "network", "sequence", "settings")),
    ],
    "strength": ["ufc_bert/controls/extend.py"],  # in its `conflicts_with`
    "extend": ["commands/generate.py"],  # argparse's action of the same name
    "guide": [
        "ufc_bert/sketches.py",  # the control's image processing, which needs NumPy at import
        # The public setting `data.guide`: its declaration, readers, migration and rejection.
        *("settings/common.py", "data/*", "storage/migrations.py", "gans/stages.py"),
    ],
}
CONTROL_LIST = "ufc_bert/controls/builtin.py"


def iterate_names(source):
    """Yields the identifiers in `source`, and the repr of each string that is a single word."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Constant) and re.fullmatch(r"[\w-]+", str(node.value)):
            yield repr(str(node.value).lstrip("-"))
        values = (getattr(node, key, None) for key in ("id", "attr", "arg", "name"))
        yield from (value for value in values if isinstance(value, str))


def test_no_file_names_a_system_that_it_does_not_belong_to_or_depend_on():
    matches = []
    for path, source in SOURCES.items():
        package = path.split("/")[0]
        allowed = {package, *(SYSTEM_PATTERNS.keys() - GENERATORS if package in GENERATORS else ())}
        pattern = "|".join(x for system, x in SYSTEM_PATTERNS.items() if system not in allowed)
        if path not in SYSTEM_EXEMPTIONS:
            matches += [(path, match[0]) for match in re.finditer(pattern, source, re.I)]
    assert len(SOURCES) > 100 and not matches


@pytest.fixture(scope="module")
def names_by_path():
    return {path: {*iterate_names(source)} for path, source in SOURCES.items()}


@pytest.mark.parametrize("control", CONTROL_PATTERNS)
def test_control_is_named_only_in_its_module_and_the_list(control, names_by_path):
    pattern, module = CONTROL_PATTERNS[control], f"ufc_bert/controls/{control}.py"
    paths = {
        path
        for path, names in names_by_path.items()
        if any(re.search(pattern, name, re.I) for name in names)
    }
    exemptions = [module, CONTROL_LIST, *CONTROL_EXEMPTIONS.get(control, ())]
    assert not {path for path in paths if not any(fnmatch(path, x) for x in exemptions)}


def test_only_the_list_imports_a_control():
    controls = list_enabled_controls(None, "ufc_bert")
    assert {x.name for x in controls} == {*CONTROL_PATTERNS, "image", "keep", "sampler", "guidance"}
    modules = "|".join(control.__module__ for control in controls)
    importers = {path for path, source in SOURCES.items() if re.search(modules, source)}
    assert importers == {CONTROL_LIST, "figures.py"}


def test_imports_have_no_cycle():
    graph = grimp.build_graph("ufc_jax", cache_dir=None)  # with lazy and TYPE_CHECKING imports
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    graphlib.TopologicalSorter(imports).prepare()  # raises CycleError


def test_no_class_name_is_defined_twice():
    nodes = (node for source in SOURCES.values() for node in ast.walk(ast.parse(source)))
    counts = collections.Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert not [name for name, count in counts.items() if count > 1]
