"""convgrad.dask reads its operands as convgrad does, and convgrad reads Dask's."""

import tracemalloc

import dask
import dask.array as da
import nibabel
import numpy as np
import pytest
import torch
import zarr

import convgrad
import convgrad.dask as cd
from support.accuracy import assert_equal
from support.arrays import BFLOAT16
from support.processes import start_python
from support.producers import ArrayMethodOnly, BFloat16DLPack, DLPackOnly, Sharded

ONE = np.ones((1, 1, 1), np.float32)


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


def every_result(library, x, w, bias):
    """With a 1-tap filter, x has the shape of y."""
    gradients = library.conv_grad(x, w, x, wrt=("x", "w", "bias"))
    return library.conv(x, w, bias), library.conv_transpose(x, w, bias=bias), *gradients


def assert_as_in_memory(*operands):
    for lazy, expected in zip(every_result(cd, *operands), every_result(convgrad, *operands), strict=True):
        result = lazy.compute()
        assert lazy.dtype == result.dtype == expected.dtype
        assert_equal(result, expected)


@pytest.mark.parametrize(
    "form",
    [
        lambda array: torch.tensor(array, dtype=torch.bfloat16),
        lambda array: BFloat16DLPack(array.astype(BFLOAT16)),
        lambda array: np.ma.array(array, mask=False),
        lambda array: da.ma.masked_less(da.from_array(array, 2), 0),
        lambda array: np.broadcast_to(array[..., :1], array.shape),
        *(DLPackOnly, ArrayMethodOnly, Sharded, memoryview, zarr.array),
    ],
)
def test_forms_of_input(rng, form):
    assert_as_in_memory(*(form(rng.integers(0, 4, shape).astype("f4")) for shape in [(2, 2, 3), (2, 2, 1), 2]))


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz"])
def test_a_scaled_file_has_the_type_that_is_read(tmp_path, suffix):
    image = nibabel.Nifti1Image(np.arange(6, dtype=np.int16).reshape(2, 1, 3), np.eye(4))
    image.header.set_slope_inter(0.5, 1)
    nibabel.save(image, path := tmp_path / f"scan{suffix}")
    assert_as_in_memory(nibabel.load(path).dataobj, ONE, [1])


def test_a_store_stays_lazy_and_gives_its_chunks():
    store = zarr.zeros((1, 1, 2**20, 2**20), chunks=(1, 1, 1000, 1000), dtype="f4")
    y = cd.conv(store, ONE[None])
    assert y.chunks == da.from_array(store).chunks
    assert y.name == cd.conv(store, ONE[None]).name


@pytest.mark.parametrize("form", [lambda mapped: mapped, np.asarray, memoryview])
def test_one_file_mapped_as_two_types(tmp_path, form):
    cells = 2**21
    np.full(cells, -1, np.int16).tofile(path := tmp_path / "raw")
    files = [form(np.memmap(path, dtype, "r", shape=(1, 1, cells))) for dtype in (np.int16, np.uint16)]
    cd.conv(ONE, ONE)  # what Dask imports on its first use is not counted
    tracemalloc.start()
    try:
        lazy = [cd.conv(file, ONE) for file in files]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < cells
    assert [np.unique(y).tolist() for y in dask.compute(*lazy)] == [[-1], [65535]]


def test_an_empty_batch_expands_nothing_that_is_broadcast():
    bias = np.broadcast_to(np.float32(1), 2**46)
    assert cd.conv(ONE[:0], bias[:, None, None], bias).compute().shape == (0, 2**46, 1)


def masked(*shape):
    array = np.ma.ones(shape)
    array[(-1,) * len(shape)] = np.ma.masked
    return array


@pytest.mark.parametrize("form", [lambda array: array, *(lambda a, n=n: da.from_array(a, n) for n in (1, -1))])
@pytest.mark.parametrize(
    "call",
    [
        lambda spoil, x, w: cd.conv(spoil(x), w),
        lambda spoil, x, w: cd.conv(x, spoil(w)),
        lambda spoil, x, w: cd.conv(x, w, spoil(w[0, :, 0])),
        lambda spoil, x, w: cd.conv(spoil(x.mT), w, layout="NLC"),
        lambda spoil, x, w: cd.conv_transpose(spoil(x), w),
        lambda spoil, x, w: cd.conv_transpose(x, w, bias=spoil(w[0, :, 0]), stride=3),
        lambda spoil, x, w: cd.conv_grad(spoil(x), w, x, wrt="w"),
        lambda spoil, x, w: cd.conv_grad(x, spoil(w), x, wrt="x"),
        lambda spoil, x, w: cd.conv_grad(x, w, spoil(x), wrt="x"),
        lambda spoil, x, w: cd.conv_grad(x, w, spoil(x), wrt="bias"),
        lambda spoil, x, w: convgrad.conv(spoil(x), w),
        lambda spoil, x, w: convgrad.conv(list(spoil(x)), w),
    ],
)
def test_a_masked_element_is_refused(call, form):
    with pytest.raises(ValueError, match="filled"):
        dask.compute(call(lambda array: form(masked(*array.shape)), np.ones((1, 2, 3)), np.ones((2, 2, 1))))


def test_a_dask_array_is_no_out():
    with pytest.raises(TypeError, match=r"out .* would not see the write"):
        convgrad.conv(ONE, ONE, out=da.zeros_like(ONE).persist())


def test_query_planning_is_named():
    process = start_python(
        "import convgrad.dask; convgrad.dask.conv([[[1]]], [[[1]]])", DASK_ARRAY__QUERY_PLANNING="True"
    )
    assert "RuntimeError: Dask's array.query-planning is on" in process.stderr


def test_one_store_under_two_chunk_sizes_in_one_graph(tmp_path, rng):
    x, lazy = rng.random((16, 1, 64)), []
    store = zarr.create_array(tmp_path / "x.zarr", data=x, chunks=(1, 1, 64))
    for factor, size in enumerate(["1KiB", "4KiB"], 1):
        with dask.config.set({"array.chunk-size": size}):
            lazy.append(cd.conv(store, factor * ONE))
    assert lazy[0].chunks != lazy[1].chunks
    assert_equal(np.stack(dask.compute(*lazy)), np.stack([x, 2 * x]))
