"""Deblurs a 3-D scan by gradient descent on |conv(x, blur) - seen|^2 / 2, whose gradient needs the exact adjoint."""

from pathlib import Path

import numpy as np

import convgrad
from scan import load_scan, psnr, save_slices

STEPS = 60
MOMENTUM = 0.9
NOISE = 0.002

truth = load_scan()[None, None]
bell = np.exp(-0.5 * (np.arange(-3, 4, dtype=np.float32) / 1.2) ** 2)
blur = np.einsum("i,j,k->ijk", bell, bell, bell)[None, None] / bell.sum() ** 3
seen = convgrad.conv(truth, blur, padding="same")
seen += NOISE * np.random.default_rng(0).standard_normal(seen.shape, np.float32)

# The blur sums to 1, so a step of 1 is stable. Stopping early keeps the noise from being sharpened too.
x, velocity = seen.copy(), np.zeros_like(seen)
for _ in range(STEPS):
    error = convgrad.conv(x, blur, padding="same") - seen
    velocity = MOMENTUM * velocity - convgrad.conv_transpose(error, blur, padding="same")
    x = np.maximum(x + velocity, 0)

volumes = {f"blurred: {psnr(seen, truth):.1f} dB": seen, f"deblurred: {psnr(x, truth):.1f} dB": x, "original": truth}
title = f"{STEPS} steps of gradient descent with conv and conv_transpose"
save_slices(Path("build/deblur.png"), title, {name: volume[0, 0] for name, volume in volumes.items()})
