import dataclasses
import errno
import itertools
import json
import os
import re
import signal
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from training_code import loop
from training_code.engine import checkpoints, clock, stopping
from training_code.engine.runtime import Runtime
from training_code.errors import SpeedrunError, explain
from training_code.families import build_trainer
from training_code.ladder.trainer import TRAINER
from training_code.logs import reading
from training_code.recipes import EXPERIMENTS
from training_code.runs import codec, events, layout, machine
from training_code.runs.jobs import Origin, TrainJob
from training_code.runs.layout import RunId
from training_code.verify.harness import write_dataset

CPU = Runtime(device=torch.device("cpu"))
SMALL = {"vocab": 128, "eot_token": 127, "steps": 12, "val_every": 4}


class CrashError(Exception):
    pass


@pytest.fixture
def job(home):
    tokens = np.random.default_rng(0).integers(0, 16, (3, 1100))
    return TrainJob(
        run=RunId("a", "a" * 16),
        scale="smoke",
        data=write_dataset(home, tokens[0], tokens[1:]),
        hardware="one core",
        code_version="1",
        recipe=EXPERIMENTS["tyler_step_4"].resolve("smoke", SMALL).fitted(1, None),
        checkpoint_every=3,
    )


@pytest.fixture
def before_update(monkeypatch):
    """A table of what to do, once, before the update of that number. A dict is its metrics."""
    actions, update = {}, TRAINER.update

    def patched(self, step):
        replaced = actions.pop(step)() if step in actions else None
        return {**update(self, step), **(replaced or {})}

    monkeypatch.setattr(TRAINER, "update", patched)
    yield actions
    stopping.stop_requested.clear()


def crash():
    raise CrashError


def train(job, home, **changes):
    job = dataclasses.replace(job, **changes)
    codec.write(home / job.run.path / layout.JOB, job)
    return loop.train(job, home, CPU)


def unbroken(job, home):
    return train(job, home, run=RunId("unbroken", "0" * 16))


def stream(home, run, kind):
    found = events.parse((home / run.path / layout.EVENTS).read_bytes())
    return [event.data for event in found if event.kind == kind]


def steps(home, run, kind):
    return [data["step"] for data in stream(home, run, kind)]


def saved(home, job):
    return sorted(int(path.name) for path in (home / job.run.path / layout.CHECKPOINTS).iterdir())


def test_a_run_validates_saves_and_logs(job, home):
    result = train(job, home)

    assert [point.step for point in result.curve] == [0, 4, 8, 12]
    assert result.final.val_loss < result.curve[0].val_loss
    assert result.reloaded_val_loss == result.final.val_loss
    assert result.final.tokens == 12 * 256
    assert saved(home, job) == [6, 9]
    assert not (home / job.run.traces).exists()
    (log,) = reading.parse((home / job.run.path / layout.LOG).read_bytes())
    assert log.final.val_loss == round(result.final.val_loss, 4)


def test_a_pause_marks_the_run_as_stalled_in_its_result_its_log_and_a_warning(
    job, home, before_update, monkeypatch
):
    paused_s, now = [0.0], time.perf_counter
    monkeypatch.setattr(clock, "time", SimpleNamespace(perf_counter=lambda: now() + sum(paused_s)))
    before_update[6] = lambda: paused_s.append(15.0)

    (stall,) = train(job, home).stalls

    (log,) = reading.parse((home / job.run.path / layout.LOG).read_bytes())
    assert re.fullmatch(r"it stalled for 1[45]\.\d s at step 7", stall) and log.stalls == [stall]
    assert stall in stream(home, job.run, "warning")[0]["message"]


def test_waiting_for_a_core_marks_it_too(job, home, monkeypatch):
    readings = itertools.count()
    monkeypatch.setattr(machine, "queued_s", lambda pid: float(next(readings)))
    assert "shared its cores" in train(job, home).stalls[-1]


def test_a_run_that_is_lost_after_its_last_validation_keeps_one_final_time(job, home, monkeypatch):
    with monkeypatch.context() as patches, pytest.raises(CrashError):
        patches.setattr(checkpoints, "write_weights", lambda path, tensors: crash())
        train(job, home, checkpoint_every=99)
    result = train(job, home)
    (log,) = reading.parse((home / job.run.path / layout.LOG).read_bytes())
    assert log.final.train_time_s == round(result.final.train_time_s, 3)


def test_the_seed_decides_the_weights(job, home):
    other = train(job, home, seed=1, run=RunId("b", "b" * 16))
    assert train(job, home).weights_sha256 == unbroken(job, home).weights_sha256
    assert (
        other.weights_sha256
        != codec.read(type(other), home / job.run.path / layout.RESULT).weights_sha256
    )


def test_a_crashed_run_resumes_exactly_and_reports_each_step_once(job, home, before_update):
    before_update[8] = crash
    with pytest.raises(CrashError):
        train(job, home)
    assert not (home / job.run.path / layout.RESULT).exists()

    result, expected = train(job, home), unbroken(job, home)

    assert result.resumed_from_step == 6
    assert result.weights_sha256 == expected.weights_sha256
    assert [p.val_loss for p in result.curve] == [p.val_loss for p in expected.curve]
    assert steps(home, job.run, "train") == list(range(1, 13))
    assert steps(home, job.run, "val") == [0, 4, 8, 12]
    (log,) = reading.parse((home / job.run.path / layout.LOG).read_bytes())
    assert [line.step for line in log.lines if line.train_loss] == list(range(1, 13))


def test_a_run_that_starts_over_says_that_its_log_joins_two_attempts(job, home, before_update):
    before_update[2] = crash
    with pytest.raises(CrashError):
        train(job, home)
    assert train(job, home).resume_changes == ("started over after step 2",)


def test_random_state_continues(job, home, before_update):
    draws = []
    before_update.update({7: lambda: draws.append(torch.rand(1).item()), 8: crash})
    with pytest.raises(CrashError):
        train(job, home)
    before_update.update(dict.fromkeys((7, 8), lambda: draws.append(torch.rand(1).item())))
    train(job, home)
    assert draws[0] == draws[1] != draws[2]


def test_only_updates_are_on_the_clock_and_it_continues(job, home, before_update, monkeypatch):
    class Time:
        now = 0.0

        @classmethod
        def perf_counter(cls):
            return cls.now

    def taking(seconds, method):
        def slow(*args):
            Time.now += seconds
            return method(*args)

        return slow

    monkeypatch.setattr(clock, "time", Time)
    for name, seconds in {"update": 1, "validate": 100, "state": 1000}.items():
        monkeypatch.setattr(TRAINER, name, taking(seconds, getattr(TRAINER, name)))
    before_update[8] = crash
    with pytest.raises(CrashError):
        train(job, home)

    assert [point.train_time_s for point in train(job, home).curve] == [0, 4, 8, 12]


def test_warming_up_leaves_no_trace(job, home, monkeypatch):
    def warmed(*args):
        loop.warm_up(trainer := build_trainer(*args))
        return trainer

    expected = unbroken(job, home)
    monkeypatch.setattr(loop, "build_trainer", warmed)
    assert train(job, home).weights_sha256 == expected.weights_sha256


def test_a_signal_saves_and_stops(job, home, before_update):
    before_update[4] = lambda: os.kill(os.getpid(), signal.SIGTERM)
    with pytest.raises(stopping.StoppedError, match="step 5"):
        train(job, home)
    stopping.stop_requested.clear()
    assert train(job, home).resumed_from_step == 5


def test_without_a_cadence_the_clock_decides_when_to_save(job, home, monkeypatch):
    monkeypatch.setitem(stopping._CHECKPOINT_INTERVAL_S, "cpu", 0.0)
    train(job, home, checkpoint_every=None)
    assert saved(home, job) == [10, 11]


@pytest.mark.parametrize("name", ["state.safetensors", "state.json", layout.MARKER])
def test_a_damaged_checkpoint_falls_back_with_a_warning(job, home, before_update, name):
    before_update[8] = crash
    with pytest.raises(CrashError):
        train(job, home)
    path = home / job.run.path / layout.CHECKPOINTS / "6" / name
    content = bytearray(path.read_bytes())
    content[-2] ^= 1
    path.write_bytes(content)

    result = train(job, home)

    assert result.resumed_from_step == 3
    assert result.weights_sha256 == unbroken(job, home).weights_sha256
    assert "step 6 is damaged" in stream(home, job.run, "warning")[0]["message"]


def test_a_checkpoint_of_a_newer_format_is_not_replaced(job, home, before_update):
    before_update[4] = crash
    with pytest.raises(CrashError):
        train(job, home)
    (home / job.run.path / layout.CHECKPOINTS / "3" / layout.MARKER).write_text(
        json.dumps({"format": 2})
    )
    with pytest.raises(SpeedrunError, match="Upgrade"):
        train(job, home)
    assert saved(home, job) == [3]


def test_a_nan_fails_the_run_and_is_never_saved(job, home, before_update):
    before_update[5] = lambda: {"train_loss": torch.tensor(float("nan"))}
    with pytest.raises(SpeedrunError, match="train_loss is nan at step 6"):
        train(job, home)
    assert saved(home, job) == [3]
    assert not (home / job.run.path / layout.RESULT).exists()


def test_a_full_disk_says_so_and_keeps_the_last_checkpoint(job, home, before_update, monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        before_update[4] = lambda: patch.setattr(os, "fsync", full)
        with pytest.raises(OSError) as raised:
            train(job, home)
    assert "The disk is full" in explain(raised.value)
    assert train(job, home).resumed_from_step == 3


def test_a_run_continues_another_and_records_the_change(job, home, before_update):
    before_update[8] = crash
    with pytest.raises(CrashError):
        train(job, home)
    later = RunId("a", "b" * 16)

    result = train(job, home, run=later, continues=job.run, code_version="2")

    assert result.weights_sha256 == unbroken(job, home).weights_sha256
    assert result.resume_changes == (f"continues {job.run} from step 6", "code_version: 1 -> 2")
    assert steps(home, later, "train") == list(range(1, 13))


def test_stop_at_target_ends_at_the_first_validation_below_it(job, home):
    recipe = job.recipe.changed({"stop_at_target": True, "steps": 200, "adam_lr": 0.05})
    result = train(job, home, recipe=recipe, checkpoint_every=None)
    assert result.final == result.first_below(3.28)
    assert result.final.step < 200


def test_the_reloaded_loss_comes_from_the_file(job, home, monkeypatch):
    read = checkpoints.read_weights
    monkeypatch.setattr(
        checkpoints, "read_weights", lambda p: {k: 2 * t for k, t in read(p).items()}
    )
    result = train(job, home)
    assert abs(result.reloaded_val_loss - result.final.val_loss) > 0.01


def tuning(job, home, parent, **changes):
    origin = Origin(job.run, str(job.run.path / layout.WEIGHTS), parent.weights_sha256)
    recipe = job.recipe.changed({"init_from": "a", **changes})
    return dataclasses.replace(job, run=RunId("tuned", "b" * 16), recipe=recipe, origin=origin)


def test_a_fine_tune_starts_where_its_parent_ended_and_resumes_as_itself(job, home, before_update):
    parent = train(job, home)
    tuned = tuning(job, home, parent)
    whole = unbroken(tuned, home)
    assert whole.curve[0].val_loss == parent.final.val_loss

    before_update[7] = crash
    with pytest.raises(CrashError):
        train(tuned, home)
    assert train(tuned, home).weights_sha256 == whole.weights_sha256
    with pytest.raises(SpeedrunError, match=r"embed is \[128, 32\] there, and \[128, 64\] here"):
        train(tuning(job, home, parent, width=64), home, run=RunId("wide", "c" * 16))


def test_a_fine_tune_of_the_record_keeps_its_embeddings(job, home):
    small = {"vocab": 128, "bos": 15, "bigram_rows": 16, "steps": 6}
    job = dataclasses.replace(job, recipe=EXPERIMENTS["modded_nanogpt"].resolve("smoke", small))
    parent = train(job, home)
    still = train(tuning(job, home, parent, adam_lr=0, muon_lr=0), home)
    assert still.weights_sha256 == parent.weights_sha256
