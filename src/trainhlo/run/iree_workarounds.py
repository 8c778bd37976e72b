"""Ways round what IREE rejects or gets wrong. They apply at compile time; the saved module stays as it is."""

from trainhlo.artifact import mlir, portable


def adapt_for_iree(bytecode: bytes) -> bytes:
    with mlir.opened(bytecode) as module:
        mlir.drop_aliasing(mlir.functions(module)["main"])
        mlir.inline_composites(module)
        # IREE has a StableHLO of its own, which may be older than jaxlib's.
        return portable.oldest_form(mlir.serialize(module))
