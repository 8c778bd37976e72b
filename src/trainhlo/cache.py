"""Keeps small facts about this machine from one process to the next. Without them, things only take longer.

They lie in `$TRAINHLO_CACHE`, by default `~/.cache/trainhlo`. If that is set and empty, nothing is kept.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import platform
import re
from pathlib import Path


def folder() -> Path | None:
    """Return the folder for this processor and these versions, or None if there is none to write to."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "trainhlo")
    root = os.environ.get("TRAINHLO_CACHE", default)
    with contextlib.suppress(OSError, RuntimeError):  # the latter, if there is no home
        if root:
            path = Path(root).expanduser() / _name(_installation(), os.environ.get("XLA_FLAGS"))
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            return path if os.access(path, os.W_OK) else None
    return None


def read(*key: object) -> str | None:
    """Return what was written under a key, whose parts count by their `repr`."""
    with contextlib.suppress(OSError):
        return (path / _name(*key)).read_text(errors="replace") if (path := folder()) else None
    return None


def write(text: str, *key: object) -> None:
    with contextlib.suppress(OSError):
        if path := folder():
            (path / _name(*key)).write_text(text)


def _name(*key: object) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()[:32]


@functools.cache
def _installation() -> tuple[object, ...]:
    """Describe trainhlo's source, jaxlib and the processor. A home folder may be shared by unlike machines."""
    source = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.rglob("*.py"))))).digest()
    about = Path("/proc/cpuinfo")
    lines = (
        re.findall(r"(?m)^(?:model name|flags|CPU part|Features)\s*:.*", about.read_text()) if about.exists() else ()
    )
    return source, importlib.metadata.version("jaxlib"), os.cpu_count(), sorted(set(lines)) or platform.node()
