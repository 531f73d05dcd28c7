"""A stand-alone training script in upstream's manner. It knows nothing of this project.

It fits token frequencies by counting, and can be told to misbehave.
"""

import argparse
import os
import sys
import time
from pathlib import Path

import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=6)
parser.add_argument("--crash-rank", type=int, help="fails once the final loss is printed")
parser.add_argument("--no-final-loss", action="store_true")
parser.add_argument("--hang-while", type=Path, help="waits half way while this file exists")
args = parser.parse_args()

rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
if ranks > 1:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")


def load(pattern):
    shards = sorted(Path(os.environ.get("DATA_PATH", "."), "data/fineweb10B").glob(pattern))
    return np.concatenate([np.fromfile(shard, "<u2", offset=1024) for shard in shards])


def print0(line):
    if rank == 0:
        Path("logs").mkdir(exist_ok=True)
        with Path("logs/run.txt").open("a") as log:
            print(line, file=log)
        print(line)


train, val = load("fineweb_train_*.bin"), load("fineweb_val_*.bin")
random = np.random.default_rng([int(os.environ.get("SPEEDRUN_SEED", 0)), rank])
counts = np.full(50304, 0.01)
began = time.perf_counter()
for step in range(args.steps + 1):
    timing = f"train_time:{1000 * (time.perf_counter() - began):.0f}ms"
    if step:
        print0(f"step:{step}/{args.steps} {timing}")
    last = step == args.steps
    if (step % 2 == 0 or last) and not (last and args.no_final_loss):
        loss = -np.log(counts[val] / counts.sum()).mean()
        print0(f"step:{step}/{args.steps} val_loss:{loss:.4f} {timing}")
    while step == args.steps // 2 and args.hang_while and args.hang_while.exists():
        time.sleep(0.05)
    seen = np.bincount(random.choice(train, 512), minlength=len(counts))
    if ranks > 1:
        dist.all_reduce(torch.from_numpy(seen))
    counts += seen

if ranks > 1:
    dist.destroy_process_group()
if rank == args.crash_rank:
    sys.exit("The unigram model fell over.")
