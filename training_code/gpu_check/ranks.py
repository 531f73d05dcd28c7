"""The collectives: the record's parity case on two ranks, with its optimizers sharded."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from training_code.engine.runtime import Runtime
from training_code.verify import parity
from training_code.verify.harness import Deviation

RANKS = 2
_TIMEOUT = timedelta(minutes=2)  # if one rank fails, the other waits this long


def check_ranks(device_type: str, home: Path) -> list[Deviation]:
    home.mkdir()
    with ProcessPoolExecutor(RANKS, multiprocessing.get_context("spawn")) as pool:
        running = [pool.submit(_run_rank, rank, device_type, home) for rank in range(RANKS)]
        return [deviation for rank in running for deviation in rank.result()]


def _run_rank(rank: int, device_type: str, home: Path) -> list[Deviation]:
    torch.set_num_threads(1)
    device, backend = torch.device("cpu"), "gloo"
    if device_type == "cuda":
        device, backend = torch.device("cuda", rank), "nccl"
        torch.cuda.set_device(device)
    dist.init_process_group(backend, (home / "store").as_uri(), _TIMEOUT, RANKS, rank)
    runtime = Runtime(device=device, rank=rank, ranks=RANKS)
    found = parity.run_case(parity.CASES / "modded_nanogpt.json", home / str(rank), runtime)
    dist.destroy_process_group()
    return found
