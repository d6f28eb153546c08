"""Trains `paddle.vision`'s ResNet-18 on handwritten digits, and times its step before and after one line."""

import statistics
import time
from pathlib import Path

import numpy as np
import paddle
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import convgrad.paddle

STEPS_BEFORE, STEPS_AFTER = 8, 120
BATCH, SIDE, HELD_OUT = 32, 32, 400
FIGURE = Path("build/paddle_digits.png")

paddle.seed(0)
rng, digits = np.random.default_rng(0), load_digits()
grey = paddle.to_tensor(digits.images[:, None] / 16, "float32")
images = paddle.nn.functional.interpolate(grey, [SIDE, SIDE], mode="bilinear").tile([1, 3, 1, 1]).numpy()
held_out, training = np.split(rng.permutation(len(images)), [HELD_OUT])

model = paddle.vision.models.resnet18(num_classes=10)
schedule = paddle.optimizer.lr.CosineAnnealingDecay(0.02, STEPS_BEFORE + STEPS_AFTER)
optimiser = paddle.optimizer.Momentum(schedule, parameters=model.parameters())


def train() -> tuple[float, float]:
    """Takes one step, and returns its milliseconds and its loss."""
    chosen = rng.choice(training, BATCH, replace=False)
    batch, labels = paddle.to_tensor(images[chosen]), paddle.to_tensor(digits.target[chosen])
    began = time.perf_counter()
    optimiser.clear_grad()
    loss = paddle.nn.functional.cross_entropy(model(batch), labels)
    loss.backward()
    optimiser.step()
    schedule.step()
    return 1e3 * (time.perf_counter() - began), loss.item()


before = [train() for _ in range(STEPS_BEFORE)]
convgrad.paddle.enable()  # the one line; the optimiser carries on
after = [train() for _ in range(STEPS_AFTER)]

model.eval()
with paddle.no_grad():
    guesses = model(paddle.to_tensor(images[held_out])).argmax(axis=1).numpy()
print(f"{np.mean(guesses == digits.target[held_out]):.1%} of the held-out digits are read correctly")

figure = Figure(figsize=(9, 3.6), layout="constrained")
time_panel, loss_panel = figure.subplots(1, 2, subplot_kw={"xlabel": "step"})
for name, first, steps in ("before", 1, before), ("after", STEPS_BEFORE + 1, after):
    milliseconds, losses = zip(*steps, strict=True)
    label = f"{name}: {statistics.median(milliseconds):.0f} ms per step"
    print(label)
    time_panel.bar(range(first, first + len(steps)), milliseconds, width=1, label=label)
    loss_panel.plot(range(first, first + len(steps)), losses)
time_panel.set(ylabel="milliseconds")
time_panel.legend(frameon=False)
loss_panel.set(ylabel="loss", yscale="log")
figure.suptitle(f"convgrad.paddle.enable(), called after step {STEPS_BEFORE}", fontweight="bold")
FIGURE.parent.mkdir(parents=True, exist_ok=True)
figure.savefig(FIGURE, dpi=110)
print(f"the picture is {FIGURE}")
