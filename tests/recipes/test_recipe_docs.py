"""What the docs show of the recipes is what the recipes do."""

import ast
import difflib
import re

import pytest
from recipe_runs import ROOT, run_python
from torch_xla.examples.support.smoke import find_recipes

SECTIONS = dict(re.findall(r"^## (\w+_\w+)\n(.*?)(?=^## |\Z)", (ROOT / "docs/recipes.md").read_text(), re.M | re.S))


def train_function(recipe):
    """The lines of a recipe's `train`, without comments."""
    source = (ROOT / "torch_xla" / "examples" / f"{recipe}.py").read_text()
    (function,) = (node for node in ast.parse(source).body if getattr(node, "name", "") == "train")
    lines = source.splitlines()[function.lineno : function.end_lineno]
    return [code[4:] for line in lines if (code := line.partition("  # ")[0].rstrip())]


def difference(recipe):
    lines = list(difflib.unified_diff(train_function("train_resnet"), train_function(recipe), n=0))[2:]
    return "".join(f"{line}\n" for line in lines if not line.startswith("@@"))


@pytest.mark.parametrize("recipe", find_recipes())
def test_recipe_has_its_command_and_its_lines(recipe):
    section = SECTIONS[recipe]
    assert re.search(rf"^python -m torch_xla\.examples\.{recipe}\b", section, re.M)
    if recipe == "train_resnet":
        assert "".join(f"{line}\n" for line in train_function(recipe)) in section
    elif "export" in recipe:
        source = (ROOT / "torch_xla" / "examples" / f"{recipe}.py").read_text()
        (lines,) = re.findall(r"```python\n(.*?)```", section, re.S)
        assert [line for line in lines.splitlines() if line.strip() not in source] == []
    else:
        assert re.findall(r"```diff\n(.*?)```", section, re.S) == [difference(recipe)]


def test_node_metadata_example_of_the_routes_page(tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/routes.md").read_text(), re.S)
    run = run_python(tmp_path, "-c", example)
    assert run.returncode == 0, run.stderr
    assert re.search(r"stack_trace.*nn_module_stack.*linear\.Linear.*torch_fn", run.stdout)
