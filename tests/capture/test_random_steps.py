"""Steps that are put together at random from branches, counters and masks follow eager PyTorch for eight calls."""

import random
import textwrap
import types

import pytest
import torch
import torch.nn.functional as F
from loops import Loop, adam, assert_follows_eager
from torch import nn

import trainhlo

CONDITIONS = [
    "x[{i}, 0] > 0",
    "y[{i}, 1].item() < 0.3",
    "(memory.calls + {i}) % 3 == 0",
    "memory.calls < {i}",
    "memory.calls in marks",
    "x[{i}, 1] > 0 and not y[{i}, 0] > 0",
    "memory.total > 0 or x[{i}, 2] > 1",
]
FORWARD = [
    "h = h + model[{k}](h).tanh()",
    "h = model[{k}](h) * scale",
    "h = h * (0.5 if {condition} else 1.2)",
    "h = helper(h, x[{i}, 0])",
    "h = h.clone()\nh[x[:, 1] > 0.5] *= 0.3",
    "rows = (x[:, 2] > 1).nonzero()[:, 0]\nh = h.index_add(0, rows, model[{k}](h[rows]))",
    "h = h + 0.3 * memory.hidden\nmemory.hidden = h.detach().tanh()",
    "scale = scale * 0.8 + 0.01 * memory.calls",
    "memory.total += y[{i}].sum().item()",
    "extra = extra + model[{k}](h[y[:, 0] > 0.8]).square().sum() / 8",
    "model.ring[at : at + 2] = h[:2].detach()\nh = h + model.ring.mean(0)",
]
BACKWARD = [
    "nn.utils.clip_grad_norm_(model.parameters(), 0.5)",
    "for p in model.parameters():\n    if p.grad is not None and p.grad.norm() > 0.2:\n        p.grad.mul_(0.5)",
    "scheduler.step()",
    "memory.total -= loss.item()",
]
UPDATES = [
    "optimizer.step()\noptimizer.zero_grad()",
    "if {condition}:\n    optimizer.step()\noptimizer.zero_grad()",
    "if memory.calls % 2:\n    optimizer.step()\n    optimizer.zero_grad()",
]
STEP = """
def helper(h, sign):
    if sign > 0:
        return h.sin()
    return h

def step(x, y):
    memory.calls += 1
    h, scale, extra, at = x, 1.0, 0.0, memory.calls * 2 % 6
{forward}
    loss = F.mse_loss(model[3](h) * scale, y) + extra
    loss.backward()
{backward}
    return loss.detach()
"""


def source_of(seed):
    rng = random.Random(seed)

    def filled(template):
        condition = rng.choice(CONDITIONS).format(i=rng.randrange(8))
        return template.format(i=rng.randrange(8), k=rng.randrange(3), condition=condition)

    def block(templates, count, depth):
        return textwrap.indent("\n".join(statement(templates, depth) for _ in range(count)), "    ")

    def statement(templates, depth):
        if not depth or rng.random() < 0.5:
            return filled(rng.choice(templates))
        otherwise = f"\nelse:\n{block(templates, 1, depth - 1)}" if rng.random() < 0.5 else ""
        return f"if {filled('{condition}')}:\n{block(templates, rng.randint(1, 2), depth - 1)}{otherwise}"

    update = textwrap.indent(filled(rng.choice(UPDATES)), "    ")
    return STEP.format(forward=block(FORWARD, 3, 2), backward=f"{block(BACKWARD, 1, 1)}\n{update}")


def loop_of(seed):
    model = nn.ModuleList([*(nn.Linear(3, 3) for _ in range(3)), nn.Linear(3, 2)])
    model.register_buffer("ring", torch.zeros(6, 3))
    optimizer = adam(model) if seed % 2 else torch.optim.SGD(model.parameters(), 0.05, 0.5, weight_decay=0.1)
    others = {
        "memory": types.SimpleNamespace(calls=0, total=0.0, hidden=torch.zeros(8, 3)),
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7),
    }
    names = {"__name__": "__main__", "F": F, "nn": nn, "marks": {2, 5}, "model": model, "optimizer": optimizer} | others
    exec(compile(source_of(seed), f"<step {seed}>", "exec"), names)
    return Loop(model, optimizer=optimizer, step=names["step"], others=others)


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize(
    "seed", [pytest.param(x, marks=() if x in (1, 4, 15) else pytest.mark.sweep) for x in range(26)]
)
def test_a_random_step_follows_eager(seed):
    print(source_of(seed))
    assert_follows_eager(lambda: loop_of(seed), resumes_after=(3,))


@pytest.mark.parametrize("sizes", [(2,), (1, 2, 4)])
def test_a_random_index_picks_from_a_list(sizes):
    def step(x):
        return x[: sizes[int(torch.empty(1).uniform_(0.0, float(len(sizes))).item())]].sum()

    exported = trainhlo.export(step, (torch.ones(4),))
    run, state, sums = exported.compile(), exported.initial_state, set()
    for _ in range(40):
        state, total = run(state, torch.ones(4))
        sums.add(float(total))
    assert sums == set(sizes)
    trainhlo.verify(exported)
