"""cuda_worker.py FOLDER [fork]: holds 1 GiB on a real card and computes, adding a byte to FOLDER/PID.steps each step.

With "fork" a child that never touches CUDA does the stepping, as a data loader would.
"""

import os
import sys
import time

import torch

memory = torch.ones(1 << 28, device="cuda")
torch.cuda.synchronize()
forking = "fork" in sys.argv[2:]
if forking and os.fork():
    time.sleep(600)
with open(f"{sys.argv[1]}/{os.getpid()}.steps", "wb", buffering=0) as steps:
    for _ in range(12_000):
        assert forking or memory[:1024].sum().item() == 1024
        steps.write(b".")
        time.sleep(0.05)
