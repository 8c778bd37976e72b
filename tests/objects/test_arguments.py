"""What a step does to its arguments reaches the caller, or is refused."""

import copy
import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from harness import assert_close

import trainhlo
from trainhlo.artifact import tree


@dataclasses.dataclass
class Memory:
    hidden: torch.Tensor


def in_place(x, memory):
    memory[1:].add_(x[1:])
    return memory.sum()


def on_one_side(x, memory):
    if x[0] > 0:
        return memory.mul_(2).sum()
    return x.sum()


def in_a_dict(x, batch):
    batch["hidden"] = batch["hidden"] + x
    batch["seen"] = x.sum()
    return batch.pop("labels") * 2


def in_a_dataclass(x, memory):
    memory.hidden = memory.hidden + x


def in_a_list(x, history):
    history[0] = history.pop() + x
    return x


def appended(x, history):
    history.append(x * 2)


STEPS = {
    in_place: lambda: torch.ones(3, dtype=torch.bfloat16),
    on_one_side: lambda: torch.ones(3),
    in_a_dict: lambda: {"hidden": torch.ones(3), "labels": torch.arange(3)},
    in_a_dataclass: lambda: Memory(torch.ones(3)),
    in_a_list: lambda: [torch.ones(3), torch.zeros(3)],
    appended: list,
}


@pytest.mark.parametrize("step_fn", STEPS, ids=lambda each: each.__name__)
def test_the_caller_sees_what_it_would_in_eager(step_fn, tmp_path):
    example = STEPS[step_fn]()
    trainhlo.export(step_fn, (torch.ones(3), example)).save(tmp_path / "step")
    assert repr(example) == repr(STEPS[step_fn]())
    trainhlo.verify(exported := trainhlo.load(tmp_path / "step"))
    for x in (torch.arange(1.0, 4), -torch.ones(3)):
        ours, eager = STEPS[step_fn](), STEPS[step_fn]()
        got, want = [exported.compile()({}, x, ours)[1], ours], [step_fn(x, eager), eager]
        assert tree.map_leaves(lambda x: [*x.shape], got) == tree.map_leaves(lambda x: [*x.shape], want)
        for pair in zip(tree.leaves(got), tree.leaves(want), strict=True):
            assert_close(*pair)


def test_numpy_a_job_a_narrowed_step_and_iree():
    def count(counts, labels):
        counts.index_add_(0, labels, torch.ones_like(labels))

    examples = [(torch.zeros(2).long(), torch.zeros(size).long()) for size in (3, 4)]
    step, counts = (
        trainhlo.export_steps({"count": (count, examples)}).narrowed()["count"].compile("iree"),
        np.int64([0, 0]),
    )
    step({}, counts, np.int64([0, 1, 1]))
    with pytest.raises(trainhlo.StepError):
        step({}, counts, np.int64([0, 1, 2]))
    step({}, counts, np.int64([1, 1, 1, 1]))
    assert counts.tolist() == [1, 6]


def test_an_argument_that_cannot_be_written_is_refused_before_the_step():
    step = trainhlo.export(in_place, (torch.ones(3), torch.ones(3))).compile()
    for memory in (jnp.ones(3), np.broadcast_to(np.float32(1), 3)):
        with pytest.raises(trainhlo.ArgumentError, match=r"writes to its argument memory, and this \w+ cannot"):
            step({}, torch.ones(3), memory)


def test_what_cannot_reach_the_caller_is_refused():
    with pytest.raises(trainhlo.ExportError, match="changes the shape or the dtype of an argument"):
        trainhlo.export(lambda x: x.unsqueeze_(0) * 2, (torch.ones(3),))
    for step_fn in (in_place, in_a_dict):
        with pytest.raises(trainhlo.ExportError, match="changes an argument, and this program would not"):
            batch = torch.ones(3), copy.copy(STEPS[step_fn]())
            signature = trainhlo.Signature.from_example({}, batch, outputs=step_fn(torch.ones(3), STEPS[step_fn]()))
            trainhlo.record_reference(step_fn, batch, state={}, initial_state={}, signature=signature)
