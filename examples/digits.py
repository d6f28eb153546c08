"""Trains the network of resnet.py on scikit-learn's 8x8 digits, and fails if it misses the target accuracy."""

import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from tqdm import tqdm

from figure import save_figure
from resnet import Array, ResNet

SEED = 0
CLASSES = 10
HELD_OUT = 453  # about a quarter, and leaves whole batches
EPOCHS = 12
BATCH = 32
LEARNING_RATE = 0.01
MOMENTUM = 0.9
WEIGHT_DECAY = 5e-4
TARGET_ACCURACY = 0.97
FIGURE = Path("build/digits.png")


@dataclass
class Digits:
    images: Array  # [count, 8, 8, 1], from 0 to 1
    labels: NDArray[np.int64]


def load(rng: np.random.Generator) -> tuple[Digits, Digits]:
    """The training set and the held-out set."""
    digits = load_digits()
    images = (digits.images[..., None] / 16).astype(np.float32)
    held_out, training = np.split(rng.permutation(len(images)), [HELD_OUT])
    return Digits(images[training], digits.target[training]), Digits(images[held_out], digits.target[held_out])


def cross_entropy(scores: Array, labels: NDArray[np.int64]) -> tuple[float, Array]:
    """The mean loss, and its gradient with respect to the scores."""
    shifted = scores - scores.max(axis=1, keepdims=True)
    log_probabilities = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    one_hot = np.eye(CLASSES, dtype=np.float32)[labels]
    loss = -(log_probabilities * one_hot).sum() / len(labels)
    return float(loss), (np.exp(log_probabilities) - one_hot) / len(labels)


def evaluate(network: ResNet, digits: Digits) -> tuple[float, float]:
    """The loss and the accuracy."""
    scores = network.forward(digits.images, "infer")
    loss, _ = cross_entropy(scores, digits.labels)
    return loss, float(np.mean(scores.argmax(axis=1) == digits.labels))


def train(
    network: ResNet, training: Digits, held_out: Digits, rng: np.random.Generator
) -> tuple[list[float], list[float]]:
    """Runs SGD with momentum and a cosine schedule. Returns each batch's loss and each epoch's held-out loss."""
    batches = len(training.labels) // BATCH
    steps = EPOCHS * batches
    velocities = [np.zeros_like(parameter.value) for parameter in network.parameters]
    losses: list[float] = []
    held_out_losses: list[float] = []
    with tqdm(total=steps, desc="training", unit="batch") as progress:
        for _ in range(EPOCHS):
            for batch in np.array_split(rng.permutation(len(training.labels)), batches):
                scores = network.forward(training.images[batch], "train")
                loss, dscores = cross_entropy(scores, training.labels[batch])
                network.backward(dscores)

                rate = LEARNING_RATE * (1 + np.cos(np.pi * len(losses) / steps)) / 2
                for parameter, velocity in zip(network.parameters, velocities, strict=True):
                    velocity[...] = MOMENTUM * velocity + parameter.grad + WEIGHT_DECAY * parameter.value
                    parameter.value -= rate * velocity
                losses.append(loss)
                progress.update()
            loss, accuracy = evaluate(network, held_out)
            held_out_losses.append(loss)
            progress.set_postfix_str(f"held out: {accuracy:.1%}")
    return losses, held_out_losses


def input_gradients(network: ResNet, images: Array) -> Array:
    """The gradient of class i's score with respect to image i. "frozen" keeps the images independent."""
    network.forward(images, "frozen")
    return network.backward(np.eye(CLASSES, dtype=np.float32))


def main() -> None:
    rng = np.random.default_rng(SEED)
    training, held_out = load(rng)
    network = ResNet(rng, CLASSES)

    start = time.perf_counter()
    losses, held_out_losses = train(network, training, held_out, rng)
    seconds = time.perf_counter() - start
    _, accuracy = evaluate(network, held_out)
    summary = f"{accuracy:.1%} of {HELD_OUT} held-out digits right after {seconds:.1f} s of training"

    one_of_each = held_out.images[[np.argmax(held_out.labels == digit) for digit in range(CLASSES)]]
    save_figure(FIGURE, summary, losses, held_out_losses, one_of_each, input_gradients(network, one_of_each))
    print(f"{summary}; the picture is {FIGURE}")
    if accuracy < TARGET_ACCURACY:
        sys.exit(f"expected at least {TARGET_ACCURACY:.0%}")


if __name__ == "__main__":
    main()
