"""`ray_job RUNTIME_ENV COMMAND...`: submit a job to the launch's Ray cluster, and print its log."""

import asyncio
import json
import os
import shlex
import sys
import time
from typing import Any

ADDRESS = "SPEEDRUN_RAY_JOBS"
"""Names the cluster's job server."""
START_S = 300.0


async def run_job(entrypoint: str, runtime_env: dict[str, Any] | None = None) -> int:
    """Returns an exit status."""
    from ray.job_submission import JobStatus, JobSubmissionClient

    client = JobSubmissionClient(os.environ[ADDRESS])
    job, deadline = None, time.monotonic() + START_S
    while job is None:
        try:
            job = client.submit_job(entrypoint=entrypoint, runtime_env=runtime_env)
        except RuntimeError as error:  # Ray waits only 10 s for the head's agent to come up
            if "No available agent" not in str(error) or time.monotonic() > deadline:
                raise
    async for text in client.tail_job_logs(job):
        print(text, end="")
    while not (info := client.get_job_info(job)).status.is_terminal():
        await asyncio.sleep(0.1)
    print(f"Ray job {job} {info.status}: {info.message}".partition("\n")[0], file=sys.stderr)
    return 0 if info.status == JobStatus.SUCCEEDED else info.driver_exit_code or 1


if __name__ == "__main__":
    # Ray would start it in a copy of the folder, and what it writes there would be lost.
    in_this_folder = f"cd {shlex.quote(os.environ['DATA_PATH'])} && {shlex.join(sys.argv[2:])}"
    sys.exit(asyncio.run(run_job(in_this_folder, json.loads(sys.argv[1]))))
