"""The library's layout: layers, no circles of imports, and one home for each private API."""

import ast
import graphlib
import itertools
import re
from pathlib import Path

import pytest

import trainhlo

ROOT = Path(__file__).parents[1]
LIBRARY = ROOT / "src" / "trainhlo"
# From the top down, each with whether it may import torch.
LAYERS = {
    name.replace("/", "."): needs_torch == "yes"
    for name, needs_torch in re.findall(
        r"(?m)^\| `([\w/]+?)(?:\.py|/)` \|.*\| (yes|no) \|$", (ROOT / "docs/explanation/architecture.md").read_text()
    )
}
PRIVATE_HOMES = {
    r"torch(\.(?!ops\b)\w+)*\._(?!_)": "aten.torch_private",
    r"jaxlib\b|jax\.(_(?!_)|(core|extend|interpreters)\b)": "hlo.jax_private",
}


def layer_of(module):
    return max((name for name in LAYERS if f"{module}.".startswith(f"{name}.")), key=len, default=module)


def sources(package):
    """Each module's syntax tree by its name within the package. `a.__init__` stands for the folder `a`."""
    files = package.rglob("*.py")
    return {".".join(file.relative_to(package).with_suffix("").parts): ast.parse(file.read_text()) for file in files}


def imported_names(tree):
    """Also those inside functions and under TYPE_CHECKING, since a circle can hide there."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def import_graph(package):
    trees = sources(package)

    def file_of(name):
        parts = name.split(".")[1:]
        candidates = (".".join(parts[:end] + tail) for end in range(len(parts), -1, -1) for tail in ([], ["__init__"]))
        return next(candidate for candidate in candidates if candidate in trees)

    return {
        module: {file_of(name) for name in imported_names(tree) if name.partition(".")[0] == package.name}
        for module, tree in trees.items()
    }


def find_circle(graph):
    """A circle among the files and folders that stand side by side in any folder, or None."""
    among_siblings = {}
    for module, imported in graph.items():
        for other in imported - {module}:
            ours, theirs = module.split("."), other.split(".")
            depth = next(i for i, pair in enumerate(zip(ours, theirs, strict=False), 1) if pair[0] != pair[1])
            among_siblings.setdefault(".".join(ours[:depth]), set()).add(".".join(theirs[:depth]))
    try:
        graphlib.TopologicalSorter(among_siblings).prepare()
    except graphlib.CycleError as error:
        return set(error.args[1])
    return None


@pytest.fixture(scope="module")
def graph():
    return import_graph(LIBRARY)


def test_imports_form_no_circle(graph):
    assert "aten.graph" in graph["capture.driver"]
    assert find_circle(graph) is None


@pytest.mark.parametrize(
    ("files", "circle"),
    [
        ({"a": "import toy.b", "b": "import toy.c", "c": "def late():\n from toy.a import x"}, {"a", "b", "c"}),
        ({"up/a": "from toy.down import b", "up/c": "", "down/b": "", "down/d": "import toy.up.c"}, {"up", "down"}),
        ({"up/a": "import toy.up.inner.b", "up/inner/b": "", "up/inner/c": "import toy.up.a"}, {"up.a", "up.inner"}),
        ({"up/a": "from toy.down import b", "up/c": "import toy.up.a", "down/b": ""}, None),
    ],
)
def test_a_circle_between_files_or_folders_is_found(files, circle, tmp_path):
    for name, text in files.items():
        file = tmp_path / "toy" / f"{name}.py"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    assert find_circle(import_graph(tmp_path / "toy")) == circle


def test_each_layer_imports_only_those_below_it(graph):
    order = ["__main__", "cli", "__init__", *list(LAYERS)[1:]]
    assert set(map(layer_of, graph)) == set(order)
    upward = [
        (module, other)
        for module, imported in graph.items()
        for other in imported
        if order.index(layer_of(other)) < order.index(layer_of(module))
    ]
    assert upward == []


def test_only_the_layers_that_say_so_need_torch(graph):
    def needs_torch(module):
        return LAYERS.get(layer_of(module), False)

    for module, tree in sources(LIBRARY).items():
        packages = {name.partition(".")[0] for name in imported_names(tree)}
        assert not packages & {"torch_xla", "torchax", "torchvision"}, module
        if module.startswith(("aten.", "objects.", "reference.", "capture.", "features.")):
            assert "jax" not in packages, module
        if not needs_torch(module) and module != "__init__":  # which imports each name on first use
            assert "torch" not in packages and not any(map(needs_torch, graph[module])), module


@pytest.mark.parametrize(("pattern", "home"), PRIVATE_HOMES.items(), ids=PRIVATE_HOMES.values())
def test_private_apis_are_used_in_one_file(pattern, home):
    def names(tree):
        attributes = (ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute))
        return itertools.chain(imported_names(tree), attributes)

    users = {
        module for module, tree in sources(LIBRARY).items() if any(re.match(pattern, name) for name in names(tree))
    }
    assert users == {home}


def test_tests_are_in_the_folders_of_the_source():
    tests = ROOT / "tests"
    folders = {file.parent.relative_to(tests) for file in tests.rglob("test_*.py")} - {Path("recipes")}
    assert [folder for folder in folders if not (LIBRARY / folder).is_dir()] == []


def test_editors_see_the_same_public_names():
    static = [name.rpartition(".")[2] for name in imported_names(sources(LIBRARY)["__init__"]) if "trainhlo" in name]
    assert set(static) == {*trainhlo.__all__, "__version__"}


@pytest.mark.parametrize("folder", ["torch_xla/examples", "examples"])
def test_recipes_and_examples_use_only_public_names(folder):
    used = set()
    for tree in sources(ROOT / folder).values():
        used.update(imported_names(tree), (ast.unparse(node) for node in ast.walk(tree) if type(node) is ast.Attribute))
    names = {found[1] for name in used if (found := re.match(r"trainhlo\.(\w+)", name))}
    assert "verify" in names and names <= set(trainhlo.__all__)
