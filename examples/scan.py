"""The scan that the examples work on, and a picture of it."""

from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

Volume = NDArray[Any]


def load_scan() -> Volume:
    """An MRI of a head that ships with nibabel: 24 slices of 96 x 76 voxels, scaled from 0 to 1."""
    image = nibabel.load(files("nibabel") / "tests" / "data" / "example4d.nii.gz")
    scan = image.get_fdata(dtype=np.float32)[26:102, :, :, 0].T
    return np.asarray(scan / scan.max())


def psnr(volume: Volume, truth: Volume) -> float:
    """The peak signal-to-noise ratio, in decibels."""
    return float(-10 * np.log10(np.mean((volume - truth) ** 2)))


def save_slices(path: Path, title: str, volumes: Mapping[str, Volume]) -> None:
    """Draws two cuts through the middle of each volume."""
    figure = Figure(figsize=(3 * len(volumes), 5.6), layout="constrained")
    figure.suptitle(title, fontweight="bold")
    panels = figure.subplots(2, len(volumes), height_ratios=(96, 26), subplot_kw={"xticks": [], "yticks": []})
    for (above, below), (name, volume) in zip(panels.T, volumes.items(), strict=True):
        above.set_title(name)
        above.imshow(volume[len(volume) // 2], cmap="gray", vmin=0, vmax=0.8, origin="lower")
        below.imshow(volume[:, volume.shape[1] // 2], cmap="gray", vmin=0, vmax=0.8, origin="lower", aspect=1.1)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
    print(f"{', '.join(volumes)}; the picture is {path}")
