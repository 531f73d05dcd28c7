"""Stands in for torchrun and its ranks, so that supervising them costs no import of torch.

A job's notes script its ranks: a JSON table from a rank, or `*`, to the names of what it does.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace


class ChildFailedError(Exception):
    def __init__(self, failures):
        self.failures = failures

    def get_first_failure(self):
        return min(self.failures.items(), key=lambda item: item[1].timestamp)


def parse_args(argv):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--master-addr")
    parser.add_argument("--master-port", type=int)
    parser.add_argument("--nproc-per-node", type=int)
    parser.add_argument("--node-rank", type=int, default=os.environ["PET_NODE_RANK"])
    return parser.parse_known_args(argv)[0]


def run(args):
    first = args.node_rank * args.nproc_per_node
    ranks = [
        subprocess.Popen(
            [sys.executable, "-S", __file__, *(a for a in sys.argv if a.endswith("job.json"))],
            env=os.environ | {"LOCAL_RANK": str(local), "RANK": str(first + local)},
            start_new_session=True,
        )
        for local in range(args.nproc_per_node)
    ]
    while not any(codes := [rank.poll() for rank in ranks]):
        if None not in codes:
            return
        time.sleep(0.01)
    for rank in ranks:
        rank.terminate()
    raise ChildFailedError(
        {
            first + local: SimpleNamespace(exitcode=rank.returncode, timestamp=int(time.time()))
            for local, rank in enumerate(ranks)
            if rank.wait()
        }
    )


class Rank:
    def __init__(self, folder):
        self.folder, self.rank = folder, os.environ["RANK"]

    def leave(self, name, text=""):
        (self.folder / f".{self.rank}").write_text(text)
        (self.folder / f".{self.rank}").replace(self.folder / f"{name}-{self.rank}")

    def describe(self):
        import training_code

        seen = {"torchrun": os.getppid(), "code": training_code.__file__, "env": dict(os.environ)}
        self.leave("seen", json.dumps(seen))
        print(f"rank {self.rank} works on {self.folder.parent.name}")

    def train(self):
        """Until the test writes `go`."""

        def checkpoint(*_):
            self.leave("checkpoint")
            sys.exit(0)

        signal.signal(signal.SIGTERM, checkpoint)
        self.wait()

    def hang(self):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        self.wait()

    def wait(self):
        self.leave("pid", str(os.getpid()))
        while not (self.folder / "go").exists():
            time.sleep(0.01)

    def start_helper(self):
        helper = subprocess.Popen(["sleep", "600"], start_new_session=True)
        self.leave("helper", str(helper.pid))

    def finish(self):
        result = {"format": 1, "kind": "trace", "files": {}, "device": "none", "ranks": 1}
        (self.folder / "result.json").write_text(json.dumps(result | {"torch_version": "2"}))

    def fail(self, message="The loss is NaN."):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        from training_code.engine import failures

        print(message, file=sys.stderr)
        failures.record(f"Rank {self.rank}", message)
        sys.exit(1)

    def diverge(self):
        self.fail("Training diverged: train_loss is nan at step 3.")

    def lose_connection(self):
        self.fail("RuntimeError: Connection closed by peer [127.0.0.1]:4242")

    def fail_once_stopped(self):
        signal.signal(signal.SIGTERM, lambda *_: self.fail("The disk is full."))
        self.wait()

    def await_peer(self):
        while not (self.folder / f"pid-{1 - int(self.rank)}").exists():
            time.sleep(0.01)

    def kill_torchrun(self):
        os.kill(os.getppid(), signal.SIGKILL)

    def die(self):
        os.kill(os.getpid(), signal.SIGKILL)


def queued():
    from training_code.engine import job_queue

    return job_queue.specs()


if __name__ == "__main__":
    for spec in [*map(Path, sys.argv[1:])] or queued():
        script = json.loads(json.loads(spec.read_text())["notes"])
        for action in script.get(os.environ["RANK"], script.get("*", "")).split():
            getattr(Rank(spec.parent), action)()
