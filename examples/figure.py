"""Draws the demo's picture: the loss curves above, digits and their input gradients below."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure, SubFigure

from resnet import Array


def draw_losses(panel: SubFigure, losses: Sequence[float], held_out_losses: Sequence[float]) -> None:
    epochs = np.arange(1, len(held_out_losses) + 1)
    axes = panel.subplots()
    axes.plot(np.linspace(0, len(epochs), len(losses)), losses, color="C0", alpha=0.3, lw=0.8, label="training, batch")
    means = np.reshape(losses, (len(epochs), -1)).mean(axis=1)
    axes.plot(epochs - 0.5, means, color="C0", lw=2, label="training, mean of the epoch")
    axes.plot(epochs, held_out_losses, "o-", color="C1", lw=2, label="held out")
    axes.set(xlabel="epoch", ylabel="cross-entropy loss", yscale="log", xmargin=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False, ncols=3, loc="upper right")


def draw_gradients(panel: SubFigure, images: Array, gradients: Array) -> None:
    panel.suptitle("Gradient of each digit's own score: more ink on a red pixel raises it, on a blue one lowers it")
    above, below = panel.subplots(2, len(images), subplot_kw={"xticks": [], "yticks": []})
    limit = np.percentile(np.abs(gradients), 99)
    for digit, (image, gradient) in enumerate(zip(images, gradients, strict=True)):
        above[digit].set_title(str(digit))
        above[digit].imshow(image[..., 0], cmap="gray_r", vmin=0, vmax=1)
        colours = below[digit].imshow(gradient[..., 0], cmap="RdBu_r", vmin=-limit, vmax=limit)
    above[0].set_ylabel("image")
    below[0].set_ylabel("gradient")
    panel.colorbar(colours, ax=[*above, *below], extend="both", fraction=0.02, pad=0.01, label="d score / d pixel")


def save_figure(
    path: Path, title: str, losses: Sequence[float], held_out_losses: Sequence[float], images: Array, gradients: Array
) -> None:
    figure = Figure(figsize=(11, 6.6), layout="constrained")
    figure.suptitle(title, fontsize="x-large", fontweight="bold")
    top, bottom = figure.subfigures(2, height_ratios=(4, 3), hspace=0.05)
    draw_losses(top, losses, held_out_losses)
    draw_gradients(bottom, images, gradients)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)
