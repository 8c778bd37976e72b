"""The benchmarks run and report. No test looks at a time."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


def rows(script, *arguments, folder):
    output = subprocess.check_output([sys.executable, BENCHMARKS / script, *arguments], cwd=folder, text=True)
    return [
        [cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines() if line.startswith("| mlp")
    ]


def test_compare_gives_a_table_and_a_chart(tmp_path):
    table = rows("compare.py", "mlp", "--modes", "trainhlo-xla", "--rounds=1", "--seconds=0.01", folder=tmp_path)
    assert [(row[1], row[-1]) for row in table] == [("eager", "agree"), ("trainhlo-xla", "agree")]
    assert re.fullmatch(r"[\d.]+ \([\d.]+\)", table[1][6])  # the first step, and that of a second process
    assert (tmp_path / "benchmark.png").stat().st_size


def test_the_gpu_check_runs_on_a_cpu_and_writes_each_result(tmp_path):
    table = rows("gpu_check.py", "--device=cpu", "--minutes=30", folder=tmp_path)
    written = (tmp_path / "gpu_check.md").read_text()
    assert [row[-1] for row in table] == ["agree"] * 2 and written.count(": passes;") == 7 and "| mlp" in written


def test_breakdown_finds_the_kernels_in_the_profile(tmp_path):
    ((_, _, products, convolutions, *_),) = rows("breakdown.py", "mlp", folder=tmp_path)
    assert products != "0%" and convolutions == "0%"


def test_memory_gives_a_row_for_each_step():
    output = subprocess.check_output([sys.executable, BENCHMARKS / "memory.py", "--width=64", "SGD"], text=True)
    assert re.search(r"\| SGD( \| [\d.]+){4} \|\n\n.* \d+%", output)


def test_export_cost_gives_ratios():
    command = [sys.executable, BENCHMARKS / "export_cost.py", "mlp", "--rows", "full_export", "bare_export"]
    assert len(re.findall(r"\| [\d.]+ \([\d.]+ / [\d.]+\) \|", subprocess.check_output(command, text=True))) == 2


def test_llamas_step_has_about_as_many_ops_as_in_jax():
    output = subprocess.check_output([sys.executable, BENCHMARKS / "op_counts.py"], text=True)
    _, _, ratio, _, with_metadata = output.splitlines()[-1].strip("|").split("|")
    assert float(ratio) < 1.1 and float(with_metadata.split()[0]) < 4


def test_jit_cost_finds_one_copy_of_the_state(tmp_path):
    ((_, _, _, memory, _, _),) = rows("jit_cost.py", "mlp", "--seconds=0", folder=tmp_path)
    assert 1 <= float(memory) < 1.2


@pytest.mark.sweep
def test_large_model_gives_a_row_for_each_mesh():
    output = subprocess.check_output([sys.executable, BENCHMARKS / "large_model.py", "--layers=1"], text=True)
    states = [float(line.split("|")[2]) for line in output.splitlines() if line.startswith("| `")]
    assert states[0] > states[2] > 10 * states[1]


def test_validation_cost_gives_a_ratio(tmp_path):
    ((_, checks, ratio, _),) = rows("validation_cost.py", "mlp", "--pairs=2", folder=tmp_path)
    assert checks == "1" and float(ratio.split()[0]) > 0
