"""Chapter 1 of the tutorial: train your own loop through trainhlo, and save it.

Run: python examples/tutorial/train.py
"""

import matplotlib.pyplot as plt
import torch
from torch import nn

import trainhlo

torch.manual_seed(0)
x = torch.rand(256, 1) * 6 - 3
y = torch.sin(2 * x) + 0.1 * torch.randn(256, 1)

model = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 300, eta_min=0.01)


@trainhlo.jit(export_node_metadata=True)
def step(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
    return loss


predictions = {}
for epoch in range(1, 301):
    for batch in zip(x.split(32), y.split(32), strict=True):
        step(*batch)
    scheduler.step()
    if epoch in (1, 30, 300):
        with torch.no_grad():
            predictions[epoch] = model(x)
        print(f"epoch {epoch}: loss {nn.functional.mse_loss(predictions[epoch], y):.2f}")

order = x[:, 0].argsort()
plt.figure(figsize=(6, 3), layout="tight")
plt.scatter(x, y, s=4, color="lightgray")
for epoch, prediction in predictions.items():
    plt.plot(x[order], prediction[order], label=f"epoch {epoch}")
plt.legend()
plt.savefig("wave.png")

step.export().save("wave")

job = trainhlo.load("wave")
print(trainhlo.verify(job))

program, state = job["step"].compile(), job.initial_state
state, loss = program(state, x[:32].numpy(), y[:32].numpy())
print(list(state))
print(f"loss {float(loss):.2f}")
