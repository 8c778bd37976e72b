import collections
import gc
import importlib.util
import os
import random
import sys
import types

import numpy as np
import pytest

# Without these, torch_xla and JAX may probe for a cloud TPU.
os.environ["PJRT_DEVICE"] = "CPU"
os.environ["JAX_PLATFORMS"] = "cpu"
# Compiling takes much of the time, and the test workers already fill the cores. An empty XLA_FLAGS has LLVM optimize.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["TRAINHLO_CACHE"] = ""  # or a test would depend on those before it


def pytest_configure(config):
    config.option.loadscopereorder = False  # or xdist would undo the order below


def pytest_collection_modifyitems(items):
    # The slowest file comes first, so that no worker is left alone with it at the end.
    items.sort(key=lambda item: item.path.name != "test_benchmarks.py")
    for item in items:
        if item.get_closest_marker("sweep"):
            item.add_marker(pytest.mark.timeout(3600))


@pytest.fixture(autouse=True, scope="session")
def frozen_functions():
    """An export searches and collects the whole heap, which here has every library that any test imports.

    So what exists already is frozen, and its functions are looked up in this table, by the id of their code.
    """
    functions, search = collections.defaultdict(list), gc.get_referrers
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gc, "unfreeze", lambda: None)
        patch.setattr(gc, "get_referrers", lambda *xs: search(*xs) + [f for x in xs for f in functions.get(id(x), ())])
        yield functions


@pytest.fixture(autouse=True, scope="module")
def freeze_the_heap(frozen_functions):
    gc.collect()
    for item in gc.get_objects():
        if type(item) is types.FunctionType:
            frozen_functions[id(item.__code__)].append(item)
    gc.freeze()


def seed():
    """So that no test hangs on the tests before it."""
    random.seed(0)
    np.random.seed(0)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(0)


seed_the_modules_fixtures = pytest.fixture(autouse=True, scope="module", name="seed_the_modules_fixtures")(seed)
seed_the_test = pytest.fixture(autouse=True, name="seed_the_test")(seed)


@pytest.fixture(autouse=True)
def only_the_tests_own_threads(monkeypatch):
    """Hide pytest's threads and those of earlier tests, so that an export runs as in a plain script."""
    if importlib.util.find_spec("torch"):
        from trainhlo.objects import usage

        earlier, find = set(sys._current_frames()), usage.other_threads
        monkeypatch.setattr(usage, "other_threads", lambda: {k: v for k, v in find().items() if k not in earlier})
