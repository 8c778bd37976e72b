"""Lowerings from ATen ops to `jax.lax`, one family a file. Importing this package registers them all."""

from trainhlo.lower.ops import (  # noqa: F401
    activations,
    arithmetic,
    convolution,
    creation,
    embedding,
    indexing,
    losses,
    matmul,
    normalization,
    ordering,
    padding,
    pooling,
    reductions,
    resizing,
    shapes,
    special,
)
