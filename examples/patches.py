"""Denoises a 3-D scan patch by patch: vol2col cuts overlapping patches, and col2vol blends them back."""

from pathlib import Path

import numpy as np

import convgrad
from scan import Volume, load_scan, psnr, save_slices

PATCH = 6
NOISE = 0.06


def denoise(noisy: Volume, stride: int) -> Volume:
    """Drops from each patch the principal components in which it is no stronger than the noise."""
    col = convgrad.vol2col(noisy[None], PATCH, stride=stride, padding="same")  # "same" leaves no voxel uncovered
    patches = col.reshape(PATCH**3, -1)
    _, basis = np.linalg.eigh(patches @ patches.T)
    weights = basis.T @ patches
    cleaned = (basis @ np.where(np.abs(weights) > 2.7 * NOISE, weights, 0)).reshape(col.shape)

    # col2vol sums the overlaps, so divide by how many patches lie on each voxel.
    total = convgrad.col2vol(cleaned, noisy.shape, stride=stride, padding="same")
    count = convgrad.col2vol(np.broadcast_to(np.float32(1), col.shape), noisy.shape, stride=stride, padding="same")
    return np.asarray(total[0] / count[0])


truth = load_scan()
noisy = truth + NOISE * np.random.default_rng(0).standard_normal(truth.shape, np.float32)
results = {"noisy": noisy, "side by side": denoise(noisy, stride=PATCH), "overlapping": denoise(noisy, stride=2)}
volumes = {f"{name}: {psnr(volume, truth):.1f} dB": volume for name, volume in results.items()}
save_slices(Path("build/patches.png"), "Denoising in patches of 6 x 6 x 6 voxels", volumes | {"original": truth})
