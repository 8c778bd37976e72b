"""Estimates the memory of a step's state, its batch and its activations."""

from trainhlo.hlo import ir
from trainhlo.hlo.lifetimes import peak_bytes, size_of
from trainhlo.passes.inline import inline_calls, inline_composites


def peak_memory(bytecode: bytes, state_count: int) -> dict[str, int]:
    """Return the bytes of the state, the batch and the activations, which include gradients and outputs."""
    with ir.opened(bytecode) as module:
        main = ir.main_function(inline_calls(inline_composites(module)))
        sizes = list(map(size_of, ir.body(main).arguments))
        activations = peak_bytes(ir.body(main), list(ir.operations(main)[-1].operands)[:state_count])
    parts = {"state": sum(sizes[:state_count]), "batch": sum(sizes[state_count:]), "activations": activations}
    return {"peak": sum(parts.values())} | parts
