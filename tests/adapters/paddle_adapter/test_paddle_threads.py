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


SHARING = """
    {imports}
    import os
    import numpy as np

    def count_threads():
        return len(os.listdir("/proc/self/task"))

    x, w, dy = (paddle.randn(shape) for shape in ([8, 64, 30, 30], [64, 64, 3, 3], [8, 64, 28, 28]))
    x.stop_gradient = w.stop_gradient = False
    square = paddle.ones([512, 512])
    square @ square
    before, results = count_threads(), []
    convgrad.paddle.enable()
    for threads in 3, 1, 2, 5:
        with convgrad.threads(threads):
            y = paddle.nn.functional.conv2d(x, w)
            results.append([each.numpy() for each in (y, *paddle.grad(y, [x, w], dy))])
        print(count_threads() - before)
        square @ square
    print(all(all(map(np.array_equal, each, results[1])) for each in results))
"""


@has_mkl
@in_any_order
def test_where_paddle_has_threads_the_kernels_run_on_those(imports):
    """The pool has three, so only a count of five makes it grow."""
    output = python_output(SHARING.format(imports=imports), OMP_NUM_THREADS="3", MKL_DYNAMIC="FALSE")
    assert output.split() == ["0", "0", "0", "2", "True"]
