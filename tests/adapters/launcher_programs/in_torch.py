"""Trains a small network, and saves its state under the name that it is given."""

import sys

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Dropout(), nn.Conv2d(16, 8, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(12):
    optimizer.zero_grad()
    model(torch.randn(4, 3, 24, 24)).square().mean().backward()
    optimizer.step()
torch.save(model.state_dict(), sys.argv[1])
