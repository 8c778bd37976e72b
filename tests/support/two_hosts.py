"""Run as two processes with two CPU devices each: `verify`, a job and `jit` on one mesh, and what they refuse."""

import copy
import sys

import jax
import numpy as np
import pytest
import torch
from torch import nn

import trainhlo

SHARD = {"model.0": "colwise", "model.2": "rowwise"}


def training(model):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    def step_fn(x):
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        return loss.detach()

    return step_fn


def main(coordinator, rank):
    jax.distributed.initialize(
        coordinator, 2, rank, coordinator_bind_address=coordinator, cluster_detection_method="deactivate"
    )
    torch.manual_seed(0)
    model, batches = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)), torch.randn(3, 8, 4)
    mesh = trainhlo.Mesh({"data": 2, "model": 2}, shard=SHARD, shard_state=True)
    eager, step_fn = training(twin := copy.deepcopy(model)), training(model)
    expected = [eager(x) for x in batches]

    job = trainhlo.export_steps({"train": (step_fn, [(batches[0],)]), "predict": (lambda x: model(x), [(batches[0],)])})
    trainhlo.verify(job, device=mesh)
    train, predict, state = job["train"].compile(device=mesh), job["predict"].compile(device=mesh), job.initial_state
    assert mesh.rows(8) == slice(4 * rank, 4 * rank + 4)
    for x, loss in zip(batches, expected, strict=True):
        state, got = train(state, x[mesh.rows(8)])
        np.testing.assert_allclose(got, loss, rtol=1e-5)
    np.testing.assert_allclose(predict(state, x[mesh.rows(8)])[1], twin(x).detach(), atol=1e-6)

    # Along "model", both processes work on the same rows.
    shared = job["train"].compile(device=trainhlo.Mesh({"model": 4}, shard=SHARD))
    with pytest.raises(trainhlo.ArgumentError, match="processes 0 and 1 pass other values for x"):
        shared(job.initial_state, batches[rank])
    with pytest.raises(trainhlo.ArgumentError, match=r"other values for model\.2\.bias"):
        shared(job.initial_state | {"model.2.bias": np.float32([rank, 0])}, batches[0])
    with pytest.raises(trainhlo.ArgumentError, match="would leave a process idle"):
        job["train"].compile(device=trainhlo.Mesh({"data": 2}))

    step = trainhlo.jit(step_fn, device=mesh)
    torch.testing.assert_close([step(x) for x in batches], expected)
    with pytest.raises(trainhlo.ArgumentError, match="other values for x"):
        step(batches[rank])
    with pytest.raises(trainhlo.ArgumentError, match="process 0 reads a sharded tensor, and process 1 takes a step"):
        step(batches[0]) if rank else model[0].weight.sum()
    with pytest.raises(trainhlo.ArgumentError, match="process 1 another one"):
        model[2 * rank].weight.sum()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    torch.testing.assert_close(step(batches[0, :3]), eager(batches[0, :3]))  # a short last batch


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
