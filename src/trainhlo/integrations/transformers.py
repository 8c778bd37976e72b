"""Hugging Face's `Trainer`, with its forward, backward, clipping and update on a runtime."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from unittest import mock

import torch
import transformers

from trainhlo.errors import ArgumentError
from trainhlo.integrations.updates import for_gradients, jitted_update
from trainhlo.jitting.function import jit
from trainhlo.run.protocol import Runtime, find_factory


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` that trains through `trainhlo.jit`. Its loop, and all else, is the stock one.

    Args:
        *args: As for the stock class.
        runtime: Where the steps run.
        jit_options: Further arguments of `trainhlo.jit`.
        **kwargs: As for the stock class.
    """

    def __init__(
        self, *args: Any, runtime: Runtime = "xla", jit_options: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        find_factory(runtime)
        super().__init__(*args, **kwargs)
        if self.accelerator.num_processes > 1 or self.args.n_gpu > 1 or self.is_deepspeed_enabled:
            raise ArgumentError("this Trainer runs in one process: use jit_options={'device': trainhlo.DataParallel()}")
        if self.accelerator.scaler is not None:
            raise ArgumentError("this Trainer does not scale losses: use bf16=True in place of fp16=True")
        self._jit_options = {"runtime": runtime, **(jit_options or {})}
        self._while_training: contextlib.ExitStack | None = None
        self._forward_and_backward: Callable[..., torch.Tensor] | None = None

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with contextlib.ExitStack() as self._while_training:
                return super().train(*args, **kwargs)
        finally:
            self._while_training = self._forward_and_backward = None

    def training_step(self, model: torch.nn.Module, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        if self._while_training is None:
            return super().training_step(model, inputs, num_items_in_batch)
        if self._forward_and_backward is None:  # only now does the optimizer exist
            self._forward_and_backward = self._move_to_runtime(model, self._while_training)
        model.train()  # now, or the first step after each evaluation would need a program of its own
        return self._forward_and_backward(dict(inputs), num_items_in_batch)

    def _move_to_runtime(self, model: torch.nn.Module, stack: contextlib.ExitStack) -> Callable[..., torch.Tensor]:
        stock_step, stock_clip, weights = super().training_step, self.accelerator.clip_grad_norm_, [*model.parameters()]
        accumulated = self.accelerator.gradient_accumulation_steps

        @jit(state={"model": model}, **self._jit_options)
        def forward_and_backward(inputs: Any, num_items_in_batch: Any) -> torch.Tensor:
            return stock_step(model, inputs, num_items_in_batch)

        @jit(state={"model": dict(model.named_parameters())}, **for_gradients(self._jit_options))
        def clip(*args: Any, **kwargs: Any) -> torch.Tensor:
            return torch.nn.utils.clip_grad_norm_(weights, *args, **kwargs)

        def clip_grad_norm_(parameters: Iterable[torch.Tensor], *args: Any, **kwargs: Any) -> Any:
            parameters = list(parameters)
            is_the_model = list(map(id, parameters)) == list(map(id, weights))
            return clip(*args, **kwargs) if is_the_model else stock_clip(parameters, *args, **kwargs)

        def backward(loss: torch.Tensor, **kwargs: Any) -> None:
            """The accelerator's own names much that changes between micro-batches, and each would cost an export."""
            (loss / accumulated).backward(**kwargs)

        stack.enter_context(mock.patch.object(self.accelerator, "backward", backward))
        stack.enter_context(mock.patch.object(self.accelerator, "clip_grad_norm_", clip_grad_norm_))
        stack.enter_context(jitted_update(model, self.optimizer.optimizer, self._jit_options))  # type: ignore[union-attr]
        return forward_and_backward
