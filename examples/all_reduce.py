"""How fast a cluster sums a tensor. Every rank runs this, as under a plain torchrun."""

import os
import time

import torch
import torch.distributed as dist

SIZES_MIB = (1, 4) if os.environ.get("SPEEDRUN_SCALE") == "smoke" else (1, 16, 256)
REPEATS = 10

on_gpu = os.environ.get("SPEEDRUN_DEVICE") != "cpu" and torch.cuda.is_available()
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)
ranks = dist.get_world_size()

for mib in SIZES_MIB:
    values = torch.ones(mib * 2**18, device=device)
    dist.all_reduce(values)  # the first one also makes the connections
    if not values.eq(ranks).all():
        raise SystemExit(f"The sum of {ranks} ones is wrong.")
    started = time.perf_counter()
    for _ in range(REPEATS):
        dist.all_reduce(values)
    values[0].item()  # waits for a GPU
    seconds = (time.perf_counter() - started) / REPEATS
    # In a ring, each rank sends 2 (n - 1) / n times the tensor.
    bus_gb_per_s = values.nbytes * 2 * (ranks - 1) / ranks / seconds / 1e9
    if dist.get_rank() == 0:
        print(f"{ranks} ranks, {mib} MiB: {1000 * seconds:.2f} ms, {bus_gb_per_s:.2f} GB/s")

dist.destroy_process_group()
