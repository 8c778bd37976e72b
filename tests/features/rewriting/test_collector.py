"""Before Python 3.11.3, a collection crashes inside a generator that runs under a profile function."""

import os
import subprocess
import sys

SCRIPT = """
import gc, torch, trainhlo

def counts():
    for _ in range(2):
        yield len([[] for _ in range(100_000)])  # enough to start full collections

def ones():
    for count in counts():
        yield 1
        (count,) * 50  # freed at once, but the stack still points to it

def step(x):
    return x * sum(ones())

gc.set_threshold(700, 1, 1)
exported = trainhlo.export(step, (torch.ones(1),), reference=False)
print(exported.compile()({}, torch.ones(1))[1], gc.isenabled())
"""


def test_a_step_with_a_generator_survives_collections():
    # The debug allocator overwrites what is freed, so that the crash is certain.
    environment = os.environ | {"PYTHONMALLOC": "debug"}
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "[2.] True\n"), done.stderr[-2000:]
