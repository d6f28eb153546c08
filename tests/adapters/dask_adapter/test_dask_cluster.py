"""convgrad.dask on two worker processes on loopback."""

import os
import signal
import time
from contextlib import contextmanager

import dask
import dask.array as da
import numpy as np
import zarr
from distributed import Client, LocalCluster, secede, wait

import convgrad
import convgrad.dask as cd
from support.accuracy import assert_equal, same_bits

WORKERS = 2
WORKER_BYTES = 384 << 20
PATIENCE_SECONDS = 400  # only ends a hang


@contextmanager
def cluster(folder, **options):
    places = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(folder)}
    with LocalCluster(n_workers=WORKERS, threads_per_worker=1, **places, **options) as local, Client(local) as client:
        yield client


def everything(x, w):
    y = cd.conv(x, w, stride=(1, 2, 1), padding=1)
    back = cd.conv_transpose(y, w, stride=(1, 2, 1), padding=1)
    return y, back, *cd.conv_grad(x, w, y, stride=(1, 2, 1), padding=1, wrt=("x", "w", "bias"))


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_killed_worker_loses_nothing_and_changes_no_bit(rng, tmp_path):
    x = da.from_array(rng.standard_normal((2, 3, 24, 24, 24), np.float32), (1, 3, 8, 8, 12))
    w, gate = rng.standard_normal((4, 3, 3, 3, 3), np.float32), tmp_path / "open"
    expected = dask.compute(*everything(x, w), scheduler="synchronous")

    def held_back(block, block_id):
        """The job cannot end before the worker is killed."""
        if block_id == (1, 0, 2, 2, 1):
            secede()  # so that the worker's one thread goes on with other chunks
            while not gate.exists():
                time.sleep(0.02)
        return block

    with cluster(tmp_path) as client:
        assert all(map(same_bits, dask.compute(*everything(x, w)), expected))
        y, *others = everything(x.map_blocks(held_back, meta=x._meta), w)
        y, *others = client.persist([y, *others])

        def holders():
            return [worker for workers in client.who_has(client.futures_of(y)).values() for worker in workers]

        wait_until(holders)
        victim = holders()[0]
        os.kill(client.run(os.getpid, workers=[victim])[victim], signal.SIGKILL)
        wait_until(lambda: victim not in client.nthreads())
        gate.touch()
        wait([y, *others], PATIENCE_SECONDS)
        assert all(map(same_bits, dask.compute(y, *others), expected))


def ramp(start, shape):
    """Small integers that differ between neighbours, from any corner of the volume."""
    axes = np.ogrid[tuple(slice(first, first + length) for first, length in zip(start, shape, strict=True))]
    return sum((prime * axis % 11).astype(np.float32) for prime, axis in zip((1, 1, 2, 3, 5), axes, strict=True))


def test_a_zarr_volume_four_times_the_workers_memory(rng, tmp_path):
    shape, chunks = (1, 1, 3072, 512, 512), (1, 1, 128, 128, 128)
    w = rng.integers(-3, 4, (1, 1, 3, 3, 3)).astype(np.float32)
    stored = {"shape": shape, "chunks": chunks, "dtype": "f4", "compressors": zarr.codecs.BloscCodec(cname="lz4")}
    source, target = (zarr.create_array(tmp_path / name, **stored) for name in ("x.zarr", "y.zarr"))
    assert source.nbytes >= 4 * WORKERS * WORKER_BYTES
    slabs = range(0, shape[2], 128)
    for depth in slabs:
        source[:, :, depth : depth + 128] = ramp((0, 0, depth, 0, 0), (1, 1, 128, 512, 512))

    with cluster(tmp_path, memory_limit=WORKER_BYTES) as client:
        workers = client.run(os.getpid)
        job = client.compute(cd.conv(da.from_zarr(source), w, padding="same").store(target, lock=False, compute=False))
        job.result(timeout=PATIENCE_SECONDS)
        assert client.run(os.getpid) == workers, "a worker was restarted for its memory"

    for depth in slabs:
        first, last = max(depth - 1, 0), min(depth + 129, shape[2])
        x = ramp((0, 0, first, 0, 0), (1, 1, last - first, 512, 512))
        padding = (first + 1 - depth, depth + 129 - last), (1, 1), (1, 1)
        assert_equal(target[:, :, depth : depth + 128], convgrad.conv(x, w, padding=padding))
