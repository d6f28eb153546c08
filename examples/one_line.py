"""Speeds up an existing PyTorch program with one line, and times its training step before and after."""

import statistics
import time
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import nn

import convgrad.torch

STEPS = 8
FIGURE = Path("build/one_line.png")

torch.manual_seed(0)
hidden = [layer for _ in range(3) for layer in (nn.Conv3d(32, 32, 3, padding=1), nn.LeakyReLU(0.25))]
model = nn.Sequential(nn.Conv3d(1, 32, 3, padding=1), nn.LeakyReLU(0.25), *hidden, nn.Conv3d(32, 1, 1))
optimiser = torch.optim.Adam(model.parameters(), lr=3e-4)
volumes = torch.randn(2, 1, 24, 24, 24)


def train() -> tuple[float, float]:
    """Takes one step, and returns its milliseconds and its loss."""
    began = time.perf_counter()
    optimiser.zero_grad()
    loss = nn.functional.mse_loss(model(volumes), volumes)
    loss.backward()
    optimiser.step()
    return 1e3 * (time.perf_counter() - began), loss.item()


before = [train() for _ in range(STEPS)]
convgrad.torch.enable()  # the one line; the optimiser carries on
after = [train() for _ in range(STEPS)]

figure = Figure(figsize=(9, 3.6), layout="constrained")
time_panel, loss_panel = figure.subplots(1, 2, subplot_kw={"xlabel": "step", "xticks": range(0, 2 * STEPS + 1, 2)})
for name, first, steps in ("before", 1, before), ("after", STEPS + 1, after):
    milliseconds, losses = zip(*steps, strict=True)
    label = f"{name}: {statistics.median(milliseconds):.0f} ms per step"
    print(label)
    time_panel.bar(range(first, first + STEPS), milliseconds, label=label)
    loss_panel.plot(range(first, first + STEPS), losses, "o-")
time_panel.set(ylabel="milliseconds")
time_panel.legend(frameon=False)
loss_panel.set(ylabel="loss")
figure.suptitle(f"convgrad.torch.enable(), called after step {STEPS}", fontweight="bold")
FIGURE.parent.mkdir(parents=True, exist_ok=True)
figure.savefig(FIGURE, dpi=110)
print(f"the picture is {FIGURE}")
