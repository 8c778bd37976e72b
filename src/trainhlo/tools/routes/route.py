"""Defines `Route`: everything in an export through another tracer that is not that tracer's own mechanism."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import TracebackType
from typing import Any, NoReturn

import torch

from trainhlo.artifact.reference import Reference, for_signature
from trainhlo.artifact.state_names import RNG
from trainhlo.aten import torch_private
from trainhlo.errors import ExportError
from trainhlo.exported import ExportedStep
from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import mlir
from trainhlo.lower.module import matmul_precision
from trainhlo.objects import naming
from trainhlo.objects.step import Step
from trainhlo.objects.variants import Variant
from trainhlo.reference.record import reference_of
from trainhlo.tools.routes.first_step import FirstStep, Update, take_first_step
from trainhlo.tools.verification import compare, require_judgement

_MAX_CAUSE = 200


class Route:
    """An export through a tracer of your choice: it names the state, records the reference, and judges the module.

    Trace inside `with Route(...) as route:`, and hand the module to `route.finish`. An exception in the block becomes
    an `ExportError` of one sentence. The step's objects and the random generators are left as they were.

    `state` is the initial state by name, in the order of `@main`: parameters, buffers, learning rates, the optimizers'
    slots, which are zeros before a first step, and last "rng" if the step uses random numbers. `signature` is what
    the module must take and return, and `reference` is what `step_fn` computes in eager PyTorch.

    Args:
        name: What messages call the route, such as "torchax".
        step_fn: The unmodified PyTorch step.
        args: Its positional arguments for a real batch.
        state: The modules and optimizers by key, as for `export`.
        arg_names: Names for the arguments in the signature. By default, those of `step_fn`.

    Raises:
        ExportError: The step fails in eager PyTorch, or a parameter has a gradient hook, which a copy of it would lose.
    """

    def __init__(
        self,
        name: str,
        step_fn: Callable[..., Any],
        args: Sequence[Any],
        *,
        state: Mapping[str, Any],
        arg_names: Sequence[str] = (),
    ) -> None:
        self._name, variant = name, Variant.of(step_fn, args, None)
        self._refused: ExportError | None = None
        variant.arg_names = (*arg_names, *variant.arg_names[len(arg_names) :])
        step = Step([variant], state)

        def in_eager() -> tuple[FirstStep, Reference]:
            self._refuse_hooks(step)
            first = take_first_step(step)
            step.may_draw = RNG in first.state
            return first, reference_of(step, first.state, first.signature)

        self._first, self.reference = step.run(in_eager)
        self.state, self.signature = self._first.state, self._first.signature

    def __enter__(self) -> Route:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if isinstance(error, Exception) and error is not self._refused:
            selves = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(trace))
            layers = [owner for owner in selves if isinstance(owner, (torch.nn.Module, torch.optim.Optimizer))]
            cause = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".:")[:_MAX_CAUSE]
            what = type(layers[-1]).__name__ if layers else "this step"
            raise self._refusal(f"{what} ({type(error).__name__}: {cause})") from error

    def refuse(self, what: str) -> NoReturn:
        """Stop the export at something that the route cannot do.

        Args:
            what: Its name, which completes "the route cannot export ...".

        Raises:
            ExportError: Always. The sentence points to `trainhlo.export`.
        """
        raise self._refusal(what)

    def updates(self) -> tuple[Update, ...]:
        """List what the optimizers do, for a route that traces the model alone and writes the update itself.

        Returns:
            One `Update` for each parameter that gets a gradient and is in an optimizer.

        Raises:
            ExportError: The step does more than that list can say: it clips gradients, or skips its optimizer.
        """
        if self._first.beyond_updates:
            self.refuse(self._first.beyond_updates)
        return self._first.updates

    def finish(self, module: str | bytes | ExportedStep) -> ExportedStep:
        """Make the traced module an exported step, and check it on XLA against the reference.

        Products and convolutions get the precision that PyTorch computes with. Left at `DEFAULT`, as tracers write
        them, they would be rounded to bfloat16 on a TPU and to TF32 on a GPU.

        Args:
            module: MLIR text or bytecode, whose `@main` takes and returns what `signature` lists. Or what
                `export` has made of the traced function, whose checks on data are then kept.

        Returns:
            The step, which passes `verify`.

        Raises:
            ExportError: A result differs from eager PyTorch's.
            VerificationError: The reference can judge nothing.
            ArtifactError: The module cannot be read, or contradicts the signature.
        """
        signature = self.signature
        if isinstance(module, ExportedStep):
            signature = replace(signature, checks=module.signature.checks)
            module = module.module
        reference = for_signature(self.reference, signature)
        exported = ExportedStep(_with_pytorchs_precision(module), signature, self.state, reference)
        report = compare(exported, "xla")
        if mismatches := report.mismatches:
            only_at_first = all(mismatch.case == 0 for mismatch in mismatches)
            slots = [mismatch for mismatch in mismatches if mismatch.name in self._first.new_slots]
            if only_at_first and slots:
                self.refuse(f"an optimizer whose slots do not start at zero, as with SGD's dampening ({slots[0]})")
            self.refuse(f"this step as PyTorch computes it ({mismatches[0]})")
        require_judgement(exported, report)
        return exported

    def _refusal(self, what: str) -> ExportError:
        self._refused = ExportError(f"the {self._name} route cannot export {what}: use trainhlo.export")
        return self._refused

    def _refuse_hooks(self, step: Step) -> None:
        for name, entry in naming.entries(step.objects).items():
            if isinstance(entry.get(), torch.Tensor) and any(torch_private.gradient_hooks(entry.get()).values()):
                self.refuse(f"the gradient hook of {name}")


def _with_pytorchs_precision(source: str | bytes) -> bytes:
    with ir.opened(source) as module:
        precision = mlir.Attribute.parse(f"#stablehlo<precision {matmul_precision().upper()}>")
        for op in ir.walk(module):
            if op.name in ir.PRODUCTS and "algorithm" not in op.attributes:
                op.attributes["precision_config"] = mlir.ArrayAttr.get([precision, precision])
        return ir.bytecode(module)
