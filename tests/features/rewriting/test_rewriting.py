"""What the rewrite of a function's syntax tree must do, and what is left without its source."""

import ast
import contextlib
import importlib
import io
import linecache
import logging
import math
import pdb
import subprocess
import sys
import textwrap
import types
from math import cos as wave

import pytest
import torch
import torch.nn.functional as F
from loops import (
    Loop,
    Loops,
    assert_follows_eager,
    assert_is_refused,
    build,
    count_traces,
    counted,
    network,
    normal,
    shifted,
)
from torch import nn

import trainhlo

loop = Loops()


@loop
def questions_about_a_flag():
    state = types.SimpleNamespace(boost=False)

    def shift(n):
        was_on, state.boost = state.boost is True, n % 3 == 0
        return 2.0 * was_on + (type(n) is int) + (type(n / 2) is float) + isinstance(state.boost, bool)

    return counted(shift)


@loop
def functions_under_other_names():
    to_float, table = float, {"whole": int}
    return counted(
        lambda n: sum(map(to_float, [n, n > 2])) / 4 + table["whole"](n / 3) + wave(n) + max([n, 3], key=float)
    )


@loop
def extremes_beside_nan():
    def shift(x):
        value = x[0, 0].sqrt().item()
        return min(0.5, value) + math.isnan(max(value, 0.5)) + max(iter([0.25, value]))

    return shifted(shift)


@loop
def shifts_and_powers():
    return counted(lambda n: ((n << 2 >> 1) + (64 >> n) + (1 << n) % 5 + 3**n % 7 + (-9 >> n * 20)) / 20)


@loop
def variables_seen_by_locals():
    def shift(x):
        if x[0, 0] > 0:
            bonus = 2.0
        return locals().get("bonus", 0.0)

    return shifted(shift)


@loop
def helper_asks_for_a_tensor():
    def is_there(value, test=torch.is_tensor):
        return test(value)

    def shift(x):
        extra = 0.0
        if x[0, 0] > 0:
            extra = x.mean()
        return 2.0 * is_there(extra / 2)

    return shifted(shift)


@loop
def method_with_super_and_a_private_name():
    class Base:
        def shift(self, x):
            return 1.0

    class Derived(Base):
        def shift(self, x):
            __own = 0.5
            if x[0, 0] > 0:
                __own = 0.25
            total = __own
            if x[1, 0] > 0:
                total += super().shift(x)
            return total

    return shifted(Derived().shift)


@loop
def generator_that_branches():
    def parts(x):
        for row in x[:7]:
            part = 0.0
            if row[0] > 0:
                part = 0.25
            yield part

    return shifted(lambda x: sum(parts(x)))


@loop
def half_scalar_over_a_large_count():
    return counted(lambda n: (torch.full((), 30000.0).half() / (n * 16000)).float())


@loop
def debugger_inside_a_branch():
    def shift(x):
        value = 0.0
        if x[0, 0] > 0:
            pdb.Pdb(stdin=io.StringIO("c\n"), stdout=io.StringIO(), nosigint=True, readrc=False).set_trace()
            value = 2.0
        return value

    return shifted(shift)


@loop
def number_or_tensor_added_to_under_another_branch():
    def shift(x):
        first = second = x.mean() if x[0, 0] > 0 else 0.0
        if x[0, 1] > 0:
            second += 1
        return first

    return shifted(shift)


@loop
def type_of_a_learning_rate():
    setup = shifted(lambda _: 2.0 * (type(setup.optimizer.param_groups[0]["lr"]) is float))
    return setup


def skipping(catch):
    """A step that skips a batch with an unknown id, through `catch(function)`."""
    model = nn.Sequential(nn.Embedding(4, 3), network())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def train(ids, y):
        F.mse_loss(model(ids), y).backward()
        optimizer.step()

    def step(ids, y):
        optimizer.zero_grad()
        catch(lambda: train(ids, y))

    return Loop(
        model, optimizer=optimizer, step=step, batch=lambda i: (torch.arange(8) % 4 + (i in (2, 5)), normal(i)[1])
    )


@loop
def except_around_a_lookup():
    def catch(work):
        try:  # noqa: SIM105
            work()
        except (KeyError, IndexError):
            pass

    return skipping(catch)


@loop
def manager_around_a_lookup():
    class Forgiving:
        def __enter__(self):
            pass

        def __exit__(self, kind, *_):
            return kind is IndexError

    def catch(work):
        with Forgiving():
            work()

    return skipping(catch)


@loop
def generator_manager_around_a_lookup():
    @contextlib.contextmanager
    def forgiving():
        try:  # noqa: SIM105
            yield
        except LookupError:
            pass

    return skipping(lambda work: forgiving()(work)())


@pytest.mark.parametrize(("make", "options"), loop.cases())
def test_follows_eager(make, options):
    assert_follows_eager(make, **options)


@pytest.mark.parametrize("caught", [IndexError, ValueError])
def test_a_handler_that_lets_the_error_pass_leaves_a_check(caught):
    def catch(work):
        try:
            work()
        except caught as error:
            if "out of memory" not in str(error):
                raise

    setup = skipping(catch)
    exported = setup.export(reference=False)
    with pytest.raises(trainhlo.StepError, match="out of range"):
        exported.compile()(exported.initial_state, *setup.batch(2))


def test_a_caught_error_of_unsure_class_is_refused():
    def step(x, rows):
        with contextlib.suppress(IndexError):
            return x.index_select(0, rows)
        return x[:1]

    with pytest.raises(trainhlo.ExportError, match="whose class depends on"):
        trainhlo.export(step, (torch.ones(3), torch.tensor([1])))


def test_unrelated_questions_and_managers_cost_no_path():
    def traces(branches):
        def shift(x):
            x, total = x[0] if isinstance(x, list) else x, 0
            with torch.no_grad():
                for row in range(branches):
                    scale = 1 if x[row, 0] > 0 else 0.5
                    total = total + scale * (type(row) is int)
                    if x[row, 1] > 100:
                        raise ValueError
            return total

        return count_traces(lambda: shifted(shift).export(reference=False))

    assert traces(2) == traces(8)


def test_the_type_of_a_number_that_changes_it_is_refused():
    def make():
        total = 0

        def shift(x):
            nonlocal total
            total = x.mean().item() if isinstance(total, int) else total / 2
            return total

        return shifted(shift)

    assert_is_refused(make, "the type of a number that is float or int")


@pytest.mark.parametrize("grow", [lambda n: n * n, lambda n: n << 20, lambda n: n**3, lambda n: n + n + n])
def test_an_integer_that_passes_64_bits_fails_a_check(grow):
    run = types.SimpleNamespace(n=3)
    exported = trainhlo.export(lambda: setattr(run, "n", grow(run.n)), (), state={"run": run}, reference=False)
    step, state, want = exported.compile(), exported.initial_state, 3
    while abs(want := grow(want)) < 2**63:
        state, _ = step(state)
        assert int(state["run.n"]) == want
    with pytest.raises(trainhlo.StepError, match="passes 64 bits"):
        step(state)


def test_a_plain_step_needs_one_attempt_and_each_further_one_is_logged(caplog):
    caplog.set_level(logging.INFO, "trainhlo")
    plain = Loop()
    trainhlo.export(lambda x, y: plain.step(x, y).item(), normal(0), reference=False)
    assert caplog.messages == []
    build(lambda: counted(lambda n: 1.0 if n > 2 else 0.0)).export(reference=False)
    assert caplog.messages[0] == "attempt 2, since a call leaves calls for the next"


SCRIPT = """
import math, torch, trainhlo
from math import sqrt
calls = 0
def step(x):
    global calls
    calls += 1
    if x.sum() > 0:
        x = x * math.cos(calls)
    return float(x.sum()) + sqrt(calls) + max(calls, 2) + isinstance(calls, int) + (type(calls / 2) is float) {}
exported = trainhlo.export(step, (torch.ones(2),))
run, state = exported.compile(), exported.initial_state
for x in torch.tensor([[1.0, 1], [-1, 0], [2, 0]]):
    state, result = run(state, x)
    assert abs(float(result) - step(x)) < 1e-5
assert "float" not in globals() and math.cos(0) == sqrt(1) and sqrt is math.sqrt
"""


def test_a_step_without_source_has_conversions_and_whole_paths():
    exec(SCRIPT.format(""), {})


def test_identity_without_source_is_refused():
    with pytest.raises(trainhlo.ExportError, match="without its source"):
        exec(SCRIPT.format("+ ((calls > 2) is True)"), {})


def test_python_dash_c_has_its_source():
    subprocess.run([sys.executable, "-c", SCRIPT.format("+ ((calls > 2) is True)"), "argument"], check=True)


def test_a_file_that_has_changed_since_its_import_is_not_used(tmp_path, monkeypatch):
    source = "def shift(x):\n    value = 0.0\n    if x[0, 0] > 0:\n        value = 2.0\n    return value\n"
    (tmp_path / "edited.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    shift = importlib.import_module("edited").shift
    (tmp_path / "edited.py").write_text(source.replace("2.0", "3.0"))
    assert_follows_eager(lambda: shifted(shift))


def test_a_notebooks_cell_is_rewritten(monkeypatch):
    cell = textwrap.dedent("""\
        import math
        def shift(x):
            total = 0.0
            for row in x:
                if row[0] > 0:
                    total += math.tanh(row[1])
            return total
    """)
    monkeypatch.setitem(linecache.cache, "<cell-1>", (len(cell), None, cell.splitlines(True), "<cell-1>"))
    namespace = {}
    for statement in ast.parse(cell).body:
        exec(compile(ast.Module([statement], []), "<cell-1>", "exec"), namespace)
    assert_follows_eager(lambda: shifted(namespace["shift"]))  # 256 whole paths would be too many


def test_a_function_from_before_gc_freeze_is_rewritten(tmp_path):
    (tmp_path / "frozen.py").write_text(
        textwrap.dedent("""\
        import gc, torch, trainhlo
        flag = False
        def step(x):
            global flag
            flag = not flag
            return x * 2 if flag is True else x
        gc.freeze()
        exported = trainhlo.export(step, (torch.ones(()),), reference=False)
        program, state = exported.compile(), exported.initial_state
        for _ in range(3):
            state, result = program(state, torch.ones(()))
            print(float(result))
    """)
    )
    assert subprocess.check_output([sys.executable, tmp_path / "frozen.py"], text=True).split() == ["2.0", "1.0", "2.0"]
