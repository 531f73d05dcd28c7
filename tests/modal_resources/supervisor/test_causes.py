import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from modal_resources.supervisor.causes import diagnose

LOST = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:9"


def raised(message):
    return f"speedrun-error: {json.dumps(message)}\n"


def report(rank, code, *, closed=False):
    """As torchrun prints it. `closed` is a rank that torchrun ended on another's account."""
    return (
        f"W1225 api.py:1028] Sending process 7{rank} closing signal SIGTERM\n" * closed
        + "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n"
        + f"  rank      : {rank} (local_rank: 0)\n  exitcode  : {code} (pid: 7{rank}) \n"
    )


def on_node(node, output):
    return "".join(f"[node {node}] {line}\n" for line in output.splitlines())


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (raised(LOST) + raised("Bad shard.") + raised("Later.") + report(0, 1), "Bad shard."),
        (raised("Odd wording.") + report(0, 1) + report(1, -9), "Rank 1 was killed by SIGKILL."),
        (raised(LOST) + report(1, -11), "Rank 1 was killed by SIGSEGV."),
        (raised("Bad shard.") + report(0, 1) + report(1, -9, closed=True), "Bad shard."),
        (raised("Bad shard.") + report(1, -6), "Bad shard."),
        (raised(LOST) + report(0, 1), LOST),
        (report(0, -15), "Rank 0 was killed by SIGTERM."),
        (report(0, 3), "Rank 0 exited with status 3. See the run's output.log."),
        ("[rank0]: KeyError: 'x'\n" + report(0, 1), "Rank 0 exited with status 1: KeyError: 'x'"),
        ("ImportError: no torch\n", "The launcher failed: ImportError: no torch"),
        ("", "The launcher failed. See the run's output.log."),
    ],
)
def test_the_root_cause_wins(output, message):
    assert diagnose(output, 1, node=0, nodes=1).ending.message.startswith(message)


@pytest.mark.parametrize(
    "output",
    [raised("Bad shard."), report(1, -9), report(1, 3), "ChildProcessError: torchrun ended.\n"],
)
def test_a_forwarded_error_names_its_node(output):
    forwarded = "Ray is up.\n" + on_node(0, raised(LOST)) + on_node(1, output) + "Job FAILED\n"
    assert diagnose(forwarded, 1, node=0, nodes=2).ending.message.startswith("On node 1: ")


@pytest.mark.parametrize("exit_code", [0, None])
def test_a_launcher_that_did_not_fail_is_not_blamed(exit_code):
    assert diagnose("ValueError: handled, and logged\n", exit_code, node=0, nodes=1) is None


@given(st.text(), st.text("step 1%|\r\n"))
def test_a_message_comes_through_whole(message, progress):
    assert diagnose(progress + raised(message), 1, node=0, nodes=1).ending.message == message


@given(st.lists(st.text() | st.sampled_from(['speedrun-error: "', '"', "[node 1] ", "\n", "\\"])))
def test_any_output_gives_a_failure(pieces):
    assert diagnose("".join(pieces), 1, node=0, nodes=2).ending.status == "failed"
