"""One convolution of its own, and four in a pool that is started by the method that it is given."""

import multiprocessing
import sys

import torch


def convolve(value):
    return torch.conv2d(torch.full((2, 8, 16, 16), value), torch.ones(8, 8, 3, 3)).mean().round().item()


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(convolve(1.0))
    with multiprocessing.get_context(sys.argv[1]).Pool(2) as pool:
        print(pool.map(convolve, [2.0, 3.0, 4.0, 5.0]))
