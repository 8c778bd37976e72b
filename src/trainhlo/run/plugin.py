"""Runs a module on a PJRT plugin that is named by its file. The plugin gets the module as it is, without any pass."""

import functools
from pathlib import Path
from typing import Any

import jax

from trainhlo.artifact.disk import files
from trainhlo.errors import ArgumentError, CompileError
from trainhlo.hlo.jax_private import compile_on, plugin_devices


@functools.cache  # a process can load a plugin only once
def _devices(path: Path) -> list[Any]:
    try:
        return plugin_devices(path)
    except RuntimeError as error:
        raise CompileError(f"cannot load {path} as a PJRT plugin: {error}") from error


def load_plugin(name: str) -> "functools.partial[PluginExecutable]":
    """Return the factory of the plugin in a file."""
    if not (path := files.located(name)).is_file():
        raise CompileError(f"there is no PJRT plugin at {path}")
    return functools.partial(PluginExecutable, _devices(path.resolve()))


class PluginExecutable:
    """A module on one of a plugin's devices. `device` is its number."""

    array_types = (jax.Array,)

    def __init__(self, devices: list[Any], module: bytes, device: int | str = 0, replicas: int = 1) -> None:
        if replicas > 1:
            raise ArgumentError(f"a plugin runs one replica here, and the step has {replicas}: register it with JAX")
        if str(device) not in map(str, range(len(devices))):
            raise ArgumentError(f"the plugin has no device {device!r}: give a number below {len(devices)}")
        self._device = devices[int(device)]
        self._execute = compile_on(self._device, module)

    def __call__(self, *arrays: Any) -> list[jax.Array]:
        with jax.enable_x64(True):
            return self._execute([jax.device_put(array, self._device) for array in arrays])
