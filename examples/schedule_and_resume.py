"""Drive an exported step from a stock scheduler, stop half way, resume from a file, and finish in PyTorch.

Run: python examples/schedule_and_resume.py
"""

import tempfile
from pathlib import Path

import torch
from torch import nn

import trainhlo

STEPS = 90

torch.manual_seed(0)
inputs = torch.randn(STEPS, 32, 4)
targets = inputs.mean(-1, keepdim=True).abs() * 2

model = nn.Sequential(nn.Linear(4, 64), nn.GELU(), nn.Dropout(0.05), nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters())
# Before the export, so that the program starts from the schedule's first learning rate and beta.
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.05, total_steps=STEPS)


def step_fn(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
    return loss


with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    exported = trainhlo.export(step_fn, (inputs[0], targets[0]))
    exported.save(folder / "step")
    step, state = exported.compile(), exported.initial_state
    for index in range(30):
        state, loss = step(state, inputs[index], targets[index])
        state = trainhlo.step_scheduler(scheduler, state)
        if index == 0:
            print(f"first step: loss {float(loss):.4f}")
    # The state holds weights, moments, hyper-parameters and the dropout key. The scheduler's position is the host's.
    trainhlo.save_state(state, folder / "state.safetensors")
    torch.save(scheduler.state_dict(), folder / "scheduler.pt")

    step, state = trainhlo.load(folder / "step").compile(), trainhlo.load_state(folder / "state.safetensors")
    scheduler.load_state_dict(torch.load(folder / "scheduler.pt"))
    for index in range(30, 60):
        state, loss = step(state, inputs[index], targets[index])
        state = trainhlo.step_scheduler(scheduler, state)
    print(f"resumed from files: loss {float(loss):.4f}")

trainhlo.restore(state, {"model": model, "optimizer": optimizer})
for index in range(60, STEPS):
    loss = step_fn(inputs[index], targets[index])
    scheduler.step()
print(f"finished in PyTorch: loss {loss.item():.4f}")
