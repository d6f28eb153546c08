"""Trains a Flax network to denoise photographs, and times its step before and after `convgrad.jax.enable()`."""

import statistics
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import linen as nn
from matplotlib.figure import Figure
from sklearn.datasets import load_sample_image

import convgrad.jax

STEPS_BEFORE, STEPS_AFTER = 8, 150
BATCH, SIDE, WIDTH = 8, 40, 32
NOISE = 0.1
FIGURE = Path("build/denoise.png")


class Denoiser(nn.Module):  # type: ignore[misc]
    @nn.compact  # type: ignore[untyped-decorator]
    def __call__(self, noisy: Any) -> Any:
        x = nn.Conv(WIDTH, (3, 3))(noisy - 0.5)
        for _ in range(2):
            x += nn.Conv(WIDTH, (3, 3))(nn.relu(nn.Conv(WIDTH, (5, 5), feature_group_count=WIDTH)(x)))
        return noisy - nn.Conv(3, (3, 3), kernel_init=nn.initializers.zeros)(x)


rng, model, optimiser = np.random.default_rng(0), Denoiser(), optax.adam(3e-3)
seen, unseen = (load_sample_image(name).astype(np.float32) / 255 for name in ("china.jpg", "flower.jpg"))
parameters = jax.jit(model.init)(jax.random.key(0), seen[None, :SIDE, :SIDE])
state = parameters, optimiser.init(parameters)


def spoil(images: Any) -> Any:
    return images + NOISE * rng.standard_normal(images.shape, np.float32)


@jax.jit  # type: ignore[untyped-decorator]
def step(parameters: Any, moments: Any, noisy: Any, clean: Any) -> Any:
    gradients = jax.grad(lambda parameters: ((model.apply(parameters, noisy) - clean) ** 2).mean())(parameters)
    updates, moments = optimiser.update(gradients, moments)
    return optax.apply_updates(parameters, updates), moments


def train(name: str, steps: int) -> None:
    global state
    milliseconds = []
    for _ in range(steps):
        corners = rng.integers(np.subtract(seen.shape[:2], SIDE), size=(BATCH, 2))
        clean = np.stack([seen[top : top + SIDE, left : left + SIDE] for top, left in corners])
        noisy, began = spoil(clean), time.perf_counter()
        state = jax.block_until_ready(step(*state, noisy, clean))
        milliseconds.append(1e3 * (time.perf_counter() - began))
    print(f"{name}: {statistics.median(milliseconds):.0f} ms per step")


train("before", STEPS_BEFORE)
convgrad.jax.enable()  # the one line; the step is compiled again
train("after", STEPS_AFTER)

clean = unseen[100:340, 200:440]
noisy = spoil(clean)
images = {"noisy": noisy, "denoised": np.asarray(model.apply(state[0], noisy[None])[0])}
figure = Figure(figsize=(9, 4.8), layout="constrained")
for panel, (name, image) in zip(figure.subplots(1, 2), images.items(), strict=True):
    title = f"{name}: {-10 * np.log10(np.mean((image - clean) ** 2)):.1f} dB"
    print(title)
    panel.imshow(image.clip(0, 1))
    panel.set(title=title, xticks=[], yticks=[])
figure.suptitle("A photograph that the network was not trained on", fontweight="bold")
FIGURE.parent.mkdir(parents=True, exist_ok=True)
figure.savefig(FIGURE, dpi=110)
print(f"the picture is {FIGURE}")
