"""Recipes for training with torch_xla. `python -m torch_xla.examples` lists them.

The helpers are in `support/`. They can also be imported without that name: `torch_xla.examples.data` is
`torch_xla.examples.support.data`.
"""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# The short module paths that have been released, and the module that each one stands for.
_ALIASES = {f"{__name__}.catalog": f"{__name__}.support.smoke"} | {
    f"{__name__}.{name}": f"{__name__}.support.{name}"
    for name in (
        *("batch_norm", "bundled_torchax", "data", "decoder", "flags", "image_folder", "lazy_graph", "models"),
        *("output", "replicas", "smoke", "step_state", "trace_report"),
    )
}


class _AliasImporter(MetaPathFinder, Loader):
    """Imports a helper only when it is asked for, since some of them load JAX or torchax."""

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _ALIASES else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_ALIASES[module.__name__])


sys.meta_path.append(_AliasImporter())


def __getattr__(name: str) -> ModuleType:
    if f"{__name__}.{name}" not in _ALIASES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
