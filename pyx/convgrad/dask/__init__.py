"""Lazy convolutions on Dask arrays that are chunked along batch and space. It needs the ``dask`` extra.

The functions take the arguments of their namesakes in `convgrad`, without ``out`` and ``accumulate``, and raise the
same errors as the graph is built. Channels, filters and biases are gathered into one chunk.
"""

from convgrad._adapter.versions import expect_known_version

expect_known_version("dask")

from convgrad.dask._conv import conv, conv_grad, conv_transpose

__all__ = ["conv", "conv_grad", "conv_transpose"]
