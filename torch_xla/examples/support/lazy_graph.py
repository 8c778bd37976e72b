"""Helps the export through torch_xla: copies a trainer to the device, and puts `@main`'s arguments in order."""

import copy
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch_xla
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir as jax_mlir
from torch import Tensor, nn
from torch_xla.examples.support.step_state import AnyTrainer

import trainhlo


def to_device(tensor: Tensor) -> Tensor:
    """Move a tensor. A scalar travels with an axis, or torch_xla would make it a constant or share its buffer."""
    if tensor.dim():
        return tensor.detach().to(torch_xla.device())
    return tensor.detach()[None].to(torch_xla.device())[0].clone()


def copy_to_device(trainer: AnyTrainer) -> AnyTrainer:
    """Copy a trainer, with its parameters, buffers, optimizer slots and learning rates on the XLA device."""
    slots = (slot for slots in trainer.optimizer.state.values() for slot in slots.values())
    moved: dict[int, Any] = {
        id(tensor): to_device(tensor) for tensor in itertools.chain(trainer.model.buffers(), slots)
    }
    moved |= {id(p): nn.Parameter(to_device(p), p.requires_grad) for p in trainer.model.parameters()}
    lazy = copy.deepcopy(trainer, memo=moved)
    for group in lazy.optimizer.param_groups:
        # SGD reads a tensor rate back to the host, unless it requires a gradient.
        group["lr"] = to_device(torch.tensor(group["lr"])).requires_grad_()
        if "capturable" in group:  # without it, Adam reads its step count back
            group["capturable"] = True
    return lazy


def arrange_arguments(bytecode: bytes, sources: Sequence[str | Tensor], signature: trainhlo.Signature) -> str:
    """Give `@main` the signature's arguments. `sources` has a name or a constant for each present one."""
    with jax_mlir.make_ir_context() as context, ir.Location.unknown():
        module = stablehlo.deserialize_portable_artifact(context, bytecode)
        main = ir.SymbolTable(module.operation)["main"]
        block = main.regions[0].blocks[0]
        old_arguments = list(block.arguments)
        new_arguments = {
            spec.name: block.add_argument(_tensor_type(spec), ir.Location.unknown()) for spec in signature.arguments
        }
        with ir.InsertionPoint.at_block_begin(block):
            for argument, source in zip(old_arguments, sources, strict=True):
                value = new_arguments[source] if isinstance(source, str) else _constant(source, argument.type)
                argument.replace_all_uses_with(value)
        for _ in old_arguments:
            block.erase_argument(0)
        results = ir.FunctionType(ir.TypeAttr(main.attributes["function_type"]).value).results
        new_type = ir.FunctionType.get([argument.type for argument in block.arguments], results)
        main.attributes["function_type"] = ir.TypeAttr.get(new_type)
        if "arg_attrs" in main.attributes:
            del main.attributes["arg_attrs"]
        return str(module)


def _tensor_type(spec: trainhlo.TensorSpec) -> Any:
    return ir.RankedTensorType.get(list(spec.shape), jax_mlir.dtype_to_ir_type(np.dtype(spec.dtype)))


def _constant(scalar: Tensor, tensor_type: Any) -> Any:
    element = ir.RankedTensorType(tensor_type).element_type
    kind = ir.FloatAttr if scalar.is_floating_point() else ir.IntegerAttr
    return stablehlo.constant(ir.DenseElementsAttr.get_splat(tensor_type, kind.get(element, scalar.item())))
