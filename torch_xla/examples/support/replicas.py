"""Keeps replicas from waiting for each other forever."""

import contextlib
import functools
import os
import sys
import threading
import time
import traceback
from argparse import Namespace
from collections.abc import Callable, Iterator

import torch_xla.debug.metrics as met
import torch_xla.runtime as xr
from tqdm import tqdm

thread_lock = threading.RLock()
_barrier_for = functools.cache(threading.Barrier)


@contextlib.contextmanager
def one_compilation() -> Iterator[None]:
    """Wrap a sync so that, of the replicas that are threads of this process, one compiles and all run its executable.

    XLA on CPU matches the sides of an all-reduce by the executable's id. Replicas that sync at the same moment compile
    one each, and never meet. A lock is no cure, because the first sync ends only after the others start.
    """
    with thread_lock:
        barrier = _barrier_for(min(xr.addressable_device_count(), xr.world_size()))
    barrier.wait()
    before = _cache_uses()
    is_first = barrier.wait() == 0
    while not is_first and _cache_uses() == before:
        time.sleep(0.001)
    yield


def _cache_uses() -> int:
    """Count the syncs that have stored their executable in the cache, or have found it there."""
    return xr.get_num_cached_compilation_graph() + (met.counter_value("CachedCompile") or 0)


def use_cpu_replicas(count: int) -> None:
    """Make torch_xla see this many CPU devices. Call it before the device is opened."""
    os.environ["CPU_NUM_DEVICES"] = str(count)
    os.environ["PJRT_CPU_ASYNC_CLIENT"] = "0"  # so that sync(wait=True) returns only when the step has run
    # A replica holds a thread while it waits in an all-reduce, and by default there is one thread for each core.
    os.environ["XLA_THREAD_POOL_SIZE"] = os.environ["PJRT_NPROC"] = str((os.cpu_count() or 1) + count)


def run_or_exit(index: int, train: Callable[[int, Namespace], None], args: Namespace) -> None:
    """Run one replica, and end the process if it raises: `torch_xla.launch` would wait for the others forever."""
    tqdm.set_lock(thread_lock)  # its default is a semaphore, which an exit would leak
    try:
        train(index, args)
        return
    except SystemExit as error:
        print(error, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)
