"""Keeps replicas from waiting for each other forever."""

import contextlib
import functools
import os
import sys
import threading
import traceback
from argparse import Namespace
from collections.abc import Callable, Iterator

import torch_xla.runtime as xr
from tqdm import tqdm

_turn = threading.Lock()
_progress_lock = threading.RLock()
_barrier_for = functools.cache(threading.Barrier)


@contextlib.contextmanager
def in_turn() -> Iterator[None]:
    """Replicas that are threads of this process, as on CPU, run the block one by one and go on together."""
    with _turn:
        barrier = _barrier_for(min(xr.addressable_device_count(), xr.world_size()))
    barrier.wait()  # an all-reduce gives up after ten seconds, so nobody starts one early
    with _turn:
        yield
    barrier.wait()


def run_or_exit(index: int, train: Callable[[int, Namespace], None], args: Namespace) -> None:
    """Runs one replica. `torch_xla.launch` waits for all replicas after an exception, but not after an exit."""
    tqdm.set_lock(_progress_lock)  # its default is a semaphore, which an exit would leak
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
