import paddle
import pytest

import convgrad.paddle


@pytest.fixture(autouse=True)
def stock_paddle():
    paddle.seed(0)
    yield
    convgrad.paddle.disable()
