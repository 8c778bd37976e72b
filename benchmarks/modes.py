"""The ways to run a step. Each gives a function that takes one step and returns the loss, without waiting for it."""

import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from work import Work, make_step

Step = Callable[[], Any]


def pytorch(work: Work, device: str, channels_last: bool = False, compile_mode: str | None = None) -> Step:
    model, (data, target) = work.model.to(device), (tensor.to(device) for tensor in work.batch)
    if channels_last and data.ndim == 4:
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        data = data.contiguous(memory_format=torch.channels_last)
    optimizer = work.make_optimizer(model.parameters(), fused=True)
    forward = model if compile_mode is None else torch.compile(model, mode=compile_mode)
    return partial(make_step(forward, optimizer, autocast=device == "cuda"), data, target)


def lazy_tensors(work: Work, device: str) -> Step:
    import torch_xla

    model, batch = work.model.to(torch_xla.device()), [tensor.to(torch_xla.device()) for tensor in work.batch]
    step_fn = make_step(model, work.make_optimizer(model.parameters()), autocast=False)

    def step() -> torch.Tensor:
        loss = step_fn(*batch)
        torch_xla.sync()
        return loss

    return step


def export_step(work: Work, autocast: bool) -> Any:
    import trainhlo

    objects: dict[str, Any] = {"model": work.model, "optimizer": work.make_optimizer(work.model.parameters())}
    return trainhlo.export(make_step(**objects, autocast=autocast), work.batch, state=objects, reference=False)


def exported(work: Work, device: str, runtime: str) -> Step:
    import trainhlo

    # Autocast follows the tensors' device, so a GPU step is exported from the GPU.
    data, target = (tensor.to(device) for tensor in work.batch)
    with tempfile.TemporaryDirectory() as folder:
        export_step(Work(work.model.to(device), (data, target), work.make_optimizer), device == "cuda").save(folder)
        loaded = trainhlo.load(folder)
    work.model.cpu()
    program, state = loaded.compile(runtime), loaded.initial_state
    arrays = [tensor.numpy() for tensor in work.batch]
    if device == "cuda":  # as for PyTorch, the batch is on the device already
        import jax

        with jax.enable_x64(True):
            arrays = jax.device_put(arrays)

    def step() -> Any:
        nonlocal state
        state, loss = program(state, *arrays)
        return loss

    return step


# By name: the mode, and a package that it needs.
MODES: dict[str, tuple[Callable[[Work, str], Step], str]] = {
    "eager": (pytorch, "torch"),
    "channels-last": (partial(pytorch, channels_last=True), "torch"),
    "compile": (partial(pytorch, channels_last=True, compile_mode="default"), "torch"),
    "reduce-overhead": (partial(pytorch, channels_last=True, compile_mode="reduce-overhead"), "torch"),
    "torch_xla": (lazy_tensors, "torch_xla"),
    "trainhlo-xla": (partial(exported, runtime="xla"), "jax"),
    "trainhlo-iree": (partial(exported, runtime="iree"), "iree"),
}
