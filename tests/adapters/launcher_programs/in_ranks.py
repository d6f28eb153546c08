"""Three steps of data-parallel training, for torchrun. The ranks meet through the file that it is given."""

import os
import sys

import torch
from torch import distributed, nn

rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
distributed.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=rank, world_size=ranks)
model = nn.parallel.DistributedDataParallel(nn.Conv2d(8, 8, 3))
for _ in range(3):
    model(torch.randn(2, 8, 16, 16)).sum().backward()
distributed.barrier()
distributed.destroy_process_group()
