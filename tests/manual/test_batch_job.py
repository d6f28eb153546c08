"""examples/batch_job.py, run as its user would."""

from pathlib import Path

import nibabel
import numpy as np
import pytest

from support.processes import start_script

SCRIPT = Path(__file__).resolve().parents[2] / "examples" / "batch_job.py"


def smoothed(volume, sigma):
    for axis, length in enumerate(volume.shape):
        distances = np.subtract.outer(np.arange(length), np.arange(length))
        weights = np.exp(-0.5 * (distances / sigma) ** 2) * (abs(distances) <= np.ceil(4 * sigma))
        volume = np.moveaxis(np.tensordot(weights / weights.sum(1, keepdims=True), volume, (1, axis)), 0, axis)
    return volume


def test_good_files_are_smoothed_bad_ones_named_and_finished_ones_skipped(rng, tmp_path):
    source, target = tmp_path / "in", tmp_path / "out"
    source.mkdir()
    volume, affine = rng.integers(0, 1000, (9, 20, 31)), np.diag([2.0, 3, 4, 1])
    np.save(source / "swapped.npy", np.asfortranarray(volume, ">f8"))
    nibabel.Nifti1Image(volume.astype(np.int16), affine).to_filename(source / "scan.nii.gz")
    np.save(source / "flat.npy", volume[0])
    (source / "cut.nii.gz").write_bytes((source / "scan.nii.gz").read_bytes()[:2000])
    (source / "notes.txt").write_text("not a volume")

    first = start_script(SCRIPT, source, target, "--sigma", "1.5")
    assert (first.returncode, first.stdout) == (1, "2 smoothed, 0 already done, 2 failed\n"), first.stderr
    assert all(words in first.stderr for words in ("flat.npy: expected 3 axes", "cut.nii.gz: ", "4/4"))
    assert sorted(path.name for path in target.iterdir()) == ["scan.nii.gz", "swapped.npy"]
    scan = nibabel.load(target / "scan.nii.gz")
    assert np.array_equal(scan.affine, affine)
    for result in (np.load(target / "swapped.npy"), scan.get_fdata()):
        assert result == pytest.approx(smoothed(volume, 1.5), rel=1e-5)

    finished = (target / "swapped.npy").stat()
    (source / "cut.nii.gz").unlink()
    np.save(source / "flat.npy", volume)
    second = start_script(SCRIPT, source, target)
    assert (second.returncode, second.stdout) == (0, "1 smoothed, 2 already done, 0 failed\n")
    assert (target / "swapped.npy").stat().st_ino == finished.st_ino


def test_the_source_is_never_the_target(tmp_path):
    assert "must not be the source" in start_script(SCRIPT, tmp_path, tmp_path / ".").stderr
