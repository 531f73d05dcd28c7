"""`python -m tests.support.modal_cluster RUN_DIR LAUNCHER`: repeat a local run on two nodes.

It is a program, with a loopback Modal server of its own, so that it can run where only loopback
exists. It prints the result as its last line. A node has one rank, where a real one has eight.
"""

import os
import shutil
import sys
from pathlib import Path

from modal_resources.backend import Launch
from modal_resources.hardware.choose import Hardware
from tests.support.modal_server.server import Server
from training_code.runs import codec, layout
from training_code.runs.jobs import NO_DATA, Job


def main(run_dir, launcher):
    server = Server()
    os.environ.update(server.client_env)
    from modal_resources.cloud.backend import ModalBackend

    job = codec.read(Job, run_dir / layout.JOB)
    hardware = Hardware(target="modal", device="H100", memory_gib=79, nodes=2, launcher=launcher)
    with server.workspace() as cloud:
        data = run_dir.parents[2] / layout.DATA / job.data.folder
        if job.data != NO_DATA:
            shutil.copytree(data, cloud.volume(str(layout.DATA)).path(job.data.folder))
        backend = ModalBackend(cloud.folder / "home", "me")
        backend.submit(Launch(jobs=(job,), hardware=hardware, app="cluster", timeout_s=480))
        list(backend.follow(job.run))
        cloud.calls[0].join()
        for log in cloud.file(job.run.path).glob("output*.log"):
            print(log.read_text())
        assert backend.store.exists(job.run.path / layout.RESULT), backend.ending(job.run)
        assert not cloud.calls[0].survivors
        result = backend.store.read(job.run.path / layout.RESULT).decode()
    print(result.replace("\n", ""))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
