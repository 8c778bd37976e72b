"""Holds back Python's garbage collector. With PyTorch and JAX imported, a full collection takes half a second."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused(pauses: bool = True) -> Iterator[None]:
    """Keep the collector from starting by itself."""
    pauses &= gc.isenabled()
    if pauses:
        gc.disable()
    try:
        yield
    finally:
        if pauses:
            gc.enable()


@contextlib.contextmanager
def without_full_collections() -> Iterator[None]:
    """Let it collect only the young objects, since an export's own would set off several full collections."""
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], 2**30)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
