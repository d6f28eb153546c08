"""Deblurs a 3-D scan by Richardson and Lucy's iteration, which needs a blur and its exact adjoint, borders included."""

from pathlib import Path

import numpy as np

import convgrad
from scan import Volume, load_scan, psnr, save_slices

STEPS = 150
PHOTONS = 20_000  # in the brightest voxel
BACKGROUND = 0.01
BORDER = "symmetric"  # the head goes on past the first and the last slice


def point_spread(depth: int, side: int) -> Volume:
    """A focused Gaussian beam, as in a widefield microscope: a narrow waist that opens into two cones."""
    z, y, x = np.ogrid[-(depth // 2) : depth // 2 + 1, -(side // 2) : side // 2 + 1, -(side // 2) : side // 2 + 1]
    variance = 0.9**2 * (1 + (z / 1.5) ** 2)
    light = np.exp(-(x**2 + y**2) / (2 * variance)) / variance * np.exp(-0.5 * (z / 3) ** 2)
    return np.asarray(light / light.sum(), np.float32)


psf = point_spread(15, 31)[None, None]


def blur(volume: Volume) -> Volume:
    return convgrad.conv(volume, psf, padding="same", padding_mode=BORDER)


def blur_adjoint(volume: Volume) -> Volume:
    return convgrad.conv_transpose(volume, psf, padding="same", padding_mode=BORDER)


truth = load_scan()[None, None]
counts = np.random.default_rng(0).poisson(PHOTONS * (blur(truth) + BACKGROUND))
seen = (counts / PHOTONS).astype(np.float32)

x, sensitivity = seen.copy(), blur_adjoint(np.ones_like(seen))
for _ in range(STEPS):
    x *= blur_adjoint(seen / (blur(x) + BACKGROUND)) / sensitivity

before = seen - BACKGROUND
volumes = {
    f"blurred: {psnr(before, truth):.1f} dB": before,
    f"deblurred: {psnr(x, truth):.1f} dB": x,
    "original": truth,
}
title = f"{STEPS} steps of Richardson-Lucy with a 15x31x31 point-spread function"
save_slices(Path("build/deblur.png"), title, {name: volume[0, 0] for name, volume in volumes.items()})
