"""Smooths every .npy or NIfTI volume in a folder. Run it again after an interruption, and it goes on where it was.

    python examples/batch_job.py scans smoothed --sigma 1.5

Needs nibabel and tqdm.
"""

import argparse
import os
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import nibabel
import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

import convgrad

SUFFIXES = (".npy", ".nii", ".nii.gz")


def smooth(volume: NDArray[Any], sigma: float) -> NDArray[Any]:
    """A Gaussian filter in float32, as one convolution per axis. `sigma` is in voxels."""
    if volume.ndim != 3 or volume.dtype.kind not in "biuf":
        raise ValueError(f"expected 3 axes of real numbers; found shape {volume.shape} and type {volume.dtype}")
    reach = np.ceil(4 * sigma)
    taps = np.exp(-0.5 * (np.arange(-reach, reach + 1) / sigma) ** 2).astype(np.float32)
    image = np.asarray(volume, np.float32)[None, None]
    for axis in range(2, 5):
        along = [-1 if other == axis else 1 for other in range(5)]
        image = convgrad.conv(image, taps.reshape(along), padding="same")
        # Dividing by the weight that fell inside the volume keeps its borders from darkening.
        image /= convgrad.conv(
            np.ones(image.shape[axis], np.float32).reshape(along), taps.reshape(along), padding="same"
        )
    smoothed: NDArray[Any] = image[0, 0]
    return smoothed


def process(source: Path, target: Path, sigma: float) -> None:
    # A file appears under its own name only once it is whole.
    with TemporaryDirectory(prefix=".partial-", dir=target.parent) as folder:
        partial = Path(folder, target.name)
        if source.suffix.lower() == ".npy":
            with partial.open("wb") as file:
                np.save(file, smooth(np.load(source, mmap_mode="r"), sigma))
        else:
            scan = nibabel.load(source)
            smoothed = smooth(np.asanyarray(scan.dataobj), sigma)
            type(scan)(smoothed, scan.affine, scan.header, dtype=np.float32).to_filename(partial)
        with partial.open("rb") as written:
            os.fsync(written.fileno())
        partial.replace(target)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    parser.add_argument("--sigma", type=float, default=1.0, help="in voxels; default: 1")
    parser.add_argument("--workers", type=int, default=convgrad.get_num_threads(), help="default: one per core")
    arguments = parser.parse_args()
    if not arguments.source.is_dir():
        parser.error(f"{arguments.source} is not a folder")
    if arguments.source.resolve() == arguments.target.resolve():
        parser.error("the target must not be the source")
    if not (0 < arguments.sigma < np.inf and arguments.workers > 0):
        parser.error("--sigma and --workers must be positive")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    arguments.target.mkdir(parents=True, exist_ok=True)
    sources = sorted(path for path in arguments.source.iterdir() if path.name.lower().endswith(SUFFIXES))
    pending = [path for path in sources if not (arguments.target / path.name).exists()]
    failures = 0
    # No thread setting is needed: convgrad shares the cores among the calls that are running.
    pool = ThreadPoolExecutor(arguments.workers)
    try:
        jobs = {pool.submit(process, path, arguments.target / path.name, arguments.sigma): path for path in pending}
        for job in tqdm(as_completed(jobs), total=len(jobs), unit="volume"):
            if error := job.exception():
                failures += 1
                tqdm.write(f"{jobs[job].name}: {error}", file=sys.stderr)
    finally:
        pool.shutdown(cancel_futures=True)
    print(f"{len(pending) - failures} smoothed, {len(sources) - len(pending)} already done, {failures} failed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
