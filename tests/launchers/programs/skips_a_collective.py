"""For torchrun with four ranks. It hangs."""

import torch
import torch.distributed as dist


def step(batch):
    if batch:  # The bug: a rank with an empty batch skips the collective.
        dist.all_reduce(torch.tensor(batch))


def fetch_checkpoint():
    dist.recv(torch.zeros(1), src=0)


dist.init_process_group("gloo")
step([] if dist.get_rank() == 3 else [1.0])
fetch_checkpoint()
