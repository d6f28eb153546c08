"""Trains a small network for three steps, and prints the last loss."""

import paddle
from paddle import nn

paddle.seed(0)
model = nn.Sequential(nn.Conv2D(3, 16, 3), nn.BatchNorm2D(16), nn.ReLU(), nn.Conv2D(16, 8, 3))
optimizer = paddle.optimizer.SGD(0.1, model.parameters())
for _ in range(3):
    optimizer.clear_grad()
    loss = model(paddle.randn([4, 3, 24, 24])).square().mean()
    loss.backward()
    optimizer.step()
print(float(loss))
