"""Makes glibc's malloc keep a step's scratch memory from one call to the next, and give back what an export frees.

XLA's CPU runtime allocates and frees that memory at every call. glibc hands it back to the kernel each time, and the
next call takes a page fault for every 4 KiB. XLA has no setting for it, so this changes malloc's, for the process.
"""

import ctypes
import os
import platform

BLOCK_BYTES = 30 << 20  # XLA is told to allocate in blocks of this size: malloc keeps none above 32 MiB
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_THREAD_HEAP_BYTES = 64 << 20  # a thread's heap is unmapped when it is empty, unless the pad is this large
_WORTH_KEEPING_BYTES = 8 << 20
_DEFAULT_PAD_BYTES = 128 << 10
_USERS_SETTINGS = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_TOP_PAD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_MMAP_MAX_")
_IS_GLIBC = platform.libc_ver()[0] == "glibc"

_is_keeping = False


def keep_scratch(scratch_bytes: int) -> None:
    """Set malloc to keep this much freed memory, unless that is too little to matter or too much to spare."""
    global _is_keeping
    if not _may_tune():
        return
    libc = ctypes.CDLL(None)
    # Each of the few threads that start a step keeps a copy, so there must be room for several.
    is_too_large = 8 * scratch_bytes > _memory_limit()
    if _is_keeping:
        libc.malloc_trim(0)  # what earlier steps and the compiler left
        if is_too_large:
            libc.mallopt(_M_TOP_PAD, _DEFAULT_PAD_BYTES)
            libc.mallopt(_M_TRIM_THRESHOLD, _THREAD_HEAP_BYTES)
    if scratch_bytes > _WORTH_KEEPING_BYTES and not is_too_large:
        libc.mallopt(_M_MMAP_THRESHOLD, _THREAD_HEAP_BYTES // 2)
        libc.mallopt(_M_TOP_PAD, _THREAD_HEAP_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, min(2 * scratch_bytes + _THREAD_HEAP_BYTES, 2**31 - 1))
        _is_keeping = True


def give_back() -> None:
    """Return the free pages of the heap to the system.

    PyTorch's aligned blocks leave holes that are just too small for the next tensor of the same size.
    """
    if _IS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


def _may_tune() -> bool:
    is_set = any(name in os.environ for name in _USERS_SETTINGS) or "malloc" in os.environ.get("GLIBC_TUNABLES", "")
    return not is_set and os.environ.get("TRAINHLO_TUNE_MALLOC") != "0" and _IS_GLIBC


def _memory_limit() -> int:
    """Return the machine's memory, or the container's if that is less."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    try:
        with open("/sys/fs/cgroup/memory.max") as file:
            return min(physical, int(file.read()))
    except (OSError, ValueError):
        return physical
