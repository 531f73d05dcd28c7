import pytest

from modal_resources.supervisor.causes import NO_RESULT, diagnose, root_cause
from training_code.engine.failures import LAUNCHER

LOST = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:9"


@pytest.mark.parametrize(
    ("by_rank", "message"),
    [
        ([LOST, "Bad shard.", "Later."], "Bad shard."),
        (["Odd wording.", -9], "Rank 1 was killed by SIGKILL."),
        ([LOST, -11], "Rank 1 was killed by SIGSEGV."),
        ([LOST, -40], "Rank 1 was killed by signal 40."),
        ([-6, "Bad shard."], "Bad shard."),
        ([LOST], LOST),
        ([-15], "Rank 0 was killed by SIGTERM."),
        ([-15, 3], "Rank 1 exited with status 3. See the run's output.log."),
        ([], "The launcher failed: its last line"),
    ],
)
def test_the_root_cause_wins(by_rank, message):
    failures = {LAUNCHER: 1} | {f"Rank {rank}": failure for rank, failure in enumerate(by_rank)}
    assert diagnose(failures, "its last line").ending.message.startswith(message)


def test_a_launcher_may_fail_without_a_word():
    assert diagnose({LAUNCHER: 1}, "").ending.message == "The launcher failed: it printed nothing."


@pytest.mark.parametrize(
    "failures", [{"Rank 1": "Bad shard."}, {"Rank 1": -9}, {"Rank 1": 3}, {LAUNCHER: -9}]
)
def test_another_nodes_failure_wins_over_a_lost_connection(failures):
    causes = [diagnose({LAUNCHER: 1, "Rank 0": LOST}, ""), diagnose(failures, "", "On node 1: ")]
    assert root_cause(causes).ending.message.startswith("On node 1: ")


def test_a_launcher_that_did_not_fail_is_not_blamed():
    assert diagnose({}, "ValueError: handled, and logged").ending == NO_RESULT


@pytest.mark.parametrize(
    ("failure", "passes"),
    [(-9, True), (-15, True), (LOST, True), (-11, False), (3, False), ("Bad shard.", False)],
)
def test_only_a_fault_from_outside_is_worth_another_attempt(failure, passes):
    assert diagnose({LAUNCHER: 1, "Rank 0": failure}, "").ending.killed == passes
