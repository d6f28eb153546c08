"""convgrad's OpenMP runtime beside Intel's, which Paddle loads."""

import os

import pytest

from support.processes import python_output

ORDERS = [
    "import paddle, convgrad.paddle",
    "import convgrad, paddle, convgrad.paddle",
    "import convgrad.paddle, paddle",
]
in_any_order = pytest.mark.parametrize("imports", ORDERS)
has_mkl = pytest.mark.skipif(os.uname().machine != "x86_64", reason="only Paddle for x86-64 has Intel's runtime")


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
@in_any_order
def test_the_kernels_take_convgrads_count_while_paddle_keeps_one_thread(imports):
    source = f"""
        {imports}
        import os

        def new_threads():
            before = len(os.listdir("/proc/self/task"))
            paddle.nn.functional.conv2d(x, w)
            return len(os.listdir("/proc/self/task")) - before

        x, w = paddle.ones([8, 64, 56, 56]), paddle.ones([64, 64, 3, 3])
        x @ x
        paddle.base.core.set_num_threads(1)  # as Paddle's predictors and data loaders do
        convgrad.paddle.enable()
        with convgrad.threads(1):
            alone = new_threads()
        print(convgrad.get_num_threads(), alone, new_threads() > 0)
    """
    usual = python_output("import convgrad; print(convgrad.get_num_threads())")
    assert python_output(source).split() == [usual, "0", "True"]


SPINNING = """
    {imports}
    import ctypes, pathlib
    from concurrent.futures import ThreadPoolExecutor

    intel = ctypes.CDLL(pathlib.Path(paddle.__file__).parent / "libs/libiomp5.so")

    def spin_milliseconds():
        x @ x
        with ThreadPoolExecutor(1) as pool:  # static graphs run on threads of their own
            return intel.kmp_get_blocktime(), pool.submit(intel.kmp_get_blocktime).result()

    x = paddle.ones([256, 256])
    x @ x
    before = intel.kmp_get_blocktime()
    with convgrad.paddle.enable():
        during = spin_milliseconds()
    print(before, *during, *spin_milliseconds())
"""


@has_mkl
@in_any_order
def test_intels_idle_threads_soon_sleep_while_it_is_enabled(imports):
    assert python_output(SPINNING.format(imports=imports), OMP_NUM_THREADS="2") == "200 1 1 200 200"


@has_mkl
def test_the_users_own_time_of_spinning_stands():
    assert python_output(SPINNING.format(imports=ORDERS[0]), KMP_BLOCKTIME="30").split() == ["30"] * 5
