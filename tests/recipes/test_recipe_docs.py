"""What the docs show of the recipes is what the recipes do."""

import re

import pytest
from recipe_runs import ROOT, run_python
from torch_xla.examples.support.smoke import find_recipes


@pytest.mark.parametrize("page", ["README.md", "docs/how-to/recipes.md"])
def test_the_tables_have_every_recipe(page):
    linked = re.findall(r"torch_xla/examples/(\w+)\.py\)", (ROOT / page).read_text())
    assert set(linked) - {"trainer"} == set(find_recipes())


def test_the_recipes_have_the_flags_that_the_page_gives():
    rows = re.findall(r"(?m)^\| \[`(\w+)`\]\S+ \| `(--[^`]+)`", (ROOT / "docs/how-to/recipes.md").read_text())
    sources = {recipe: (ROOT / "torch_xla" / "examples" / f"{recipe}.py").read_text() for recipe, _ in rows}
    flags = [(recipe, flag) for recipe, typed in rows for flag in re.findall(r"--[\w-]+", typed)]
    assert len(flags) > 8 and [(recipe, flag) for recipe, flag in flags if f'"{flag}"' not in sources[recipe]] == []


def test_node_metadata_example_of_the_routes_page(tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/explanation/routes.md").read_text(), re.S)
    run = run_python(tmp_path, "-c", example)
    assert run.returncode == 0, run.stderr
    assert re.search(r"stack_trace.*nn_module_stack.*linear\.Linear.*torch_fn", run.stdout)
