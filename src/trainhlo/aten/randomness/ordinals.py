"""Numbers a step's random draws by the positions of PyTorch's generators, and notices a step that seeds them."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch

from trainhlo.aten.source import refuse

_SEED = 0x7261696E


def gpu_generators() -> Sequence[torch.Generator]:
    return torch.cuda.default_generators if torch.cuda.is_initialized() else ()


class SampleCounter:
    """Numbers the draws of one call, which is the `with` block, by the position of PyTorch's generator.

    Code that rewinds the generator, as activation checkpointing does, thereby gets the same draws again. With
    `is_private`, this thread's `torch.get_rng_state` and its kin get a generator of their own, and the global one is
    left to other threads. A GPU's generator counts in its seed, which needs no kernel, and is put back at the end.
    """

    def __init__(self, is_private: bool) -> None:
        self._generator = torch.Generator() if is_private else torch.default_generator
        self._expected = torch.Generator().manual_seed(_SEED)
        self._seen: dict[Any, int] = {}
        self._patch = mock.patch.object(torch.random, "default_generator", _ThisThreads(self._generator))
        self._of_gpus = gpu_generators()
        self._next_seeds = [_SEED] * len(self._of_gpus)
        self._has_reset_a_gpu = False

    def __enter__(self) -> SampleCounter:
        self._gpu_states = [generator.get_state() for generator in self._of_gpus]
        for generator in (self._generator, *self._of_gpus):
            generator.manual_seed(_SEED)
        if self._generator is not torch.default_generator:
            self._patch.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._patch.stop()
        for generator, state, seed in zip(self._of_gpus, self._gpu_states, self._next_seeds, strict=True):
            self._has_reset_a_gpu |= generator.initial_seed() != seed > _SEED
            generator.set_state(state)

    @property
    def count(self) -> int:
        return len(self._seen)

    def next(self, device: Any) -> int:
        """Return the number of the draw that is about to happen. Refuses a step that has reseeded the generator."""
        device = torch.device(device)
        on_gpu = device.type == "cuda" and self._of_gpus
        token, is_expected = self._move_gpu(device.index) if on_gpu else self._move_cpu()
        if not is_expected:
            refuse("the step seeds PyTorch's generator", "Seed the program once, with trainhlo.export(..., seed=...).")
        return self._seen.setdefault(token, len(self._seen))

    def _move_cpu(self) -> tuple[Any, bool]:
        def draw(generator: torch.Generator) -> int:
            return int(torch.randint(2**62, (), generator=generator, device="cpu"))

        token = draw(self._generator)
        return token, token in self._seen or token == draw(self._expected)

    def _move_gpu(self, index: int | None) -> tuple[Any, bool]:
        index = torch.cuda.current_device() if index is None else index
        seed = self._of_gpus[index].initial_seed()
        self._of_gpus[index].manual_seed((seed + 1) % 2**64)
        self._next_seeds[index] += seed == self._next_seeds[index]
        return (index, seed), _SEED <= seed < self._next_seeds[index]

    def check_moved_on(self) -> None:
        """After the block, refuse a step that ends by rewinding a generator: eager would repeat its draws."""
        has_reset_the_cpu = not torch.equal(self._generator.get_state(), self._expected.get_state())
        if self._has_reset_a_gpu or (has_reset_the_cpu and self._seen):
            refuse(
                "the step draws random numbers and then resets PyTorch's generator",
                "Remove the reset (fork_rng, set_rng_state or manual_seed), or pass fixed noise as an argument.",
            )


class _ThisThreads:
    """Stands for `generator` on the thread that makes it, and for PyTorch's global generator on others."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator, self._thread = generator, threading.get_ident()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._generator if threading.get_ident() == self._thread else torch.default_generator, name)
