"""Lightning's `Trainer`, with the forward, backward, clipping and update of `fit()` on a runtime."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import lightning
import torch
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden

from trainhlo.artifact import tree
from trainhlo.errors import ArgumentError
from trainhlo.integrations.updates import for_gradients, jitted_update
from trainhlo.jitting.function import jit
from trainhlo.run.protocol import Runtime, find_factory


class Trainer(lightning.Trainer):
    """A `lightning.Trainer` that trains through `trainhlo.jit`. Its loop, and all else, is the stock one.

    Args:
        runtime: Where the steps run.
        jit_options: Further arguments of `trainhlo.jit`.
        **kwargs: As for the stock class.
    """

    def __init__(
        self, *, runtime: Runtime = "xla", jit_options: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        find_factory(runtime)
        super().__init__(**kwargs)
        if not isinstance(self.strategy, SingleDeviceStrategy):
            raise ArgumentError("this Trainer runs in one process: use jit_options={'device': trainhlo.DataParallel()}")
        if getattr(self.precision_plugin, "scaler", None) is not None:
            raise ArgumentError("this Trainer does not scale losses: use precision='bf16-mixed'")
        self.callbacks.insert(0, _OnRuntime({"runtime": runtime, **(jit_options or {})}))  # type: ignore[attr-defined]


class _OnRuntime(lightning.Callback):
    """Replaces the parts of a step for as long as a trainer trains."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options, self._while_training = options, contextlib.ExitStack()

    def on_train_start(self, trainer: lightning.Trainer, module: lightning.LightningModule) -> None:
        if not module.automatic_optimization or is_overridden("optimizer_zero_grad", module):
            raise ArgumentError(
                "this Trainer needs automatic optimization and the stock optimizer_zero_grad: use lightning.Trainer, "
                "and wrap the part of training_step that trains in trainhlo.jit"
            )
        plugin, step = trainer.precision_plugin, _TrainingStep(trainer, module, self._options)
        clip = jit(
            plugin.clip_gradients, state={"model": dict(module.named_parameters())}, **for_gradients(self._options)
        )
        for replacement in (
            mock.patch.object(trainer.strategy, "training_step", step.forward_and_backward),
            mock.patch.object(plugin, "backward", step.show_gradients),
            *([mock.patch.object(plugin, "clip_gradients", clip)] if trainer.gradient_clip_val else []),
            *(jitted_update(module, optimizer, self._options) for optimizer in trainer.optimizers),
        ):
            self._while_training.enter_context(replacement)

    def on_train_end(self, *_: Any) -> None:
        self._while_training.close()

    def on_exception(self, *_: Any) -> None:
        self._while_training.close()


class _TrainingStep:
    """Runs `training_step` and its backward pass as one program, where Lightning clears the gradients between them."""

    def __init__(self, trainer: lightning.Trainer, module: lightning.LightningModule, options: dict[str, Any]) -> None:
        self._trainer, self._module, logs = trainer, module, _Logs()
        self._logs, self._gradients = logs, list[tuple[torch.Tensor, Any]]()
        in_precision = trainer.precision_plugin.train_step_context

        @jit(state={"model": module}, **options)
        def training_step(accumulated: int, *args: Any) -> Any:
            with logs.collected(module) as logged, in_precision():
                result = module.training_step(*args)
            if (loss := result.get("loss") if isinstance(result, Mapping) else result) is not None:
                module.backward(loss / accumulated)
            return result, logged

        self._training_step = training_step

    def forward_and_backward(self, *args: Any) -> Any:
        trainer, accumulated = self._trainer, self._trainer.accumulate_grad_batches
        if trainer.fit_loop.batch_idx % accumulated == 0:
            for optimizer in trainer.optimizers:
                optimizer.zero_grad()
        result, logged = self._training_step(accumulated, *args)
        self._gradients = [(weight, weight.grad) for weight in self._module.parameters()]
        self._logs.replay(self._module, logged)
        return result

    def show_gradients(self, *_: Any, **__: Any) -> None:
        for weight, gradient in self._gradients:
            weight.grad = gradient
        self._gradients = []


class _Logs:
    """Makes outputs of a step's calls of `self.log`. What no program can return, such as a metric, waits here."""

    def __init__(self) -> None:
        self._objects: dict[str, dict[str, Any]] = {}

    @contextlib.contextmanager
    def collected(self, module: lightning.LightningModule) -> Iterator[list[dict[str, Any]]]:
        logged: list[dict[str, Any]] = []

        def log(name: str, value: Any, prog_bar: bool = False, **options: Any) -> None:
            given = {"name": name, "value": value, "prog_bar": prog_bar, **options}
            logged.append({key: x for key, x in given.items() if isinstance(x, torch.Tensor) or tree.is_constant(x)})
            self._objects[name] = {key: x for key, x in given.items() if key not in logged[-1]}

        vars(module)["log"] = log
        try:
            yield logged
        finally:
            del vars(module)["log"]

    def replay(self, module: lightning.LightningModule, logged: list[dict[str, Any]]) -> None:
        for arguments in logged:
            module.log(**arguments, **self._objects[arguments["name"]])
