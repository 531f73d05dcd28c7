import itertools
import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from training_code.data.spec import DataFile, Dataset
from training_code.logs import reading, stalls, writing
from training_code.recipes.ladder_steps import MUON
from training_code.runs.events import Event
from training_code.runs.fingerprint import code_of
from training_code.runs.jobs import TrainJob
from training_code.runs.layout import RunId

LISTING = """
print0(f"step:{step}/{steps} val_loss:{loss:.4f} train_time:{ms:.0f}ms")
# step:9/9 val_loss:1.0 train_time:1ms
print0(f"Running PyTorch {torch.version.__version__}")
"""
GPU_ROW = "|   {}  NVIDIA H100 80GB HBM3          On  |   00000000:53:00.0 Off |      0 |\n"
PROCESS_ROW = "|    0   N/A  N/A     409752      C   /usr/bin/python3      45232MiB   |\n"
ENVIRONMENT = "Running PyTorch 2.10.0+cu128 compiled for CUDA 12.8\n" + "".join(
    GPU_ROW.format(index) + PROCESS_ROW for index in range(8)
)
RUN = (
    "step:0/2 val_loss:10.8 train_time:0ms step_avg:nanms\n"
    "step:1/2 train_loss:9.5 train_time:700ms step_avg:700.00ms\n"
    "step:2/2 val_loss:3.2791 train_time:1500ms step_avg:750.00ms\n"
)
FINAL = reading.Line(step=2, steps=2, train_time_s=1.5, val_loss=3.2791)

FORMS = {
    "plain": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "listing": lambda text: (LISTING + text).encode(),
    "quoted log": lambda text: f'"""\n{RUN}"""\n{ENVIRONMENT}{text}'.encode(),
    "logger": lambda text: text.replace("step:", "2026-01-05 10:00:00 - INFO - step:").encode(),
    "bar": lambda text: text.replace("step:", " 5%|#   | 1/20 [00:01]  step:").encode(),
    "commas": lambda text: text.replace(" train_time", ", train_time").encode(),
    "noise": lambda text: text.replace("\n", "\nnext step: café\n").encode("latin-1"),
    "tagged": lambda text: text.replace("step:", "[default0]:\x1b[32mstep:").encode(),
}


def only(text):
    [log] = reading.parse(text.encode())
    return log


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["tyler-step3.log", "tyler-step6.log", "modded-2026-06-11.log"])
def test_real_logs_give_their_published_figures(real_data, name, form):
    expected = json.loads((real_data / "logs/expected.json").read_text())[name]
    [log] = reading.parse(FORMS[form]((real_data / "logs" / name).read_text()))
    assert (len(log.lines), len(log.validations)) == (expected["lines"], expected["val_lines"])
    assert (log.final.step, log.final.val_loss) == (
        expected["final_step"],
        expected["final_val_loss"],
    )
    assert round(log.final.train_time_s * 1000) == expected["train_time_ms"]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_log_ends_the_same(form):
    assert [log.final for log in reading.parse(FORMS[form](RUN))] == [FINAL]


def test_upstreams_header_tells_the_hardware_and_torch():
    assert only(LISTING + ENVIRONMENT + RUN).setup == writing.Setup(
        hardware="8 x NVIDIA H100 80GB HBM3", torch_version="2.10.0+cu128"
    )
    assert only(RUN).setup == writing.Setup()


def test_our_header_tells_everything_and_outranks_a_scripts_own():
    shard = DataFile("val.bin", 9, "0")
    data = Dataset(name='my\n"text"', version="v", folder="", val=shard, train=(), pass_tokens=9)
    job = TrainJob(
        run=RunId("a", "0" * 16),
        scale="tiny",
        data=data,
        hardware="2 x H100",
        code_version="c",
        seed=7,
        recipe=MUON,
    )
    header = writing.header(job, device="H100", ranks=2, torch_version="2.13.0", cuda=None)
    assert only(header[: header.index("planned_hardware")]).final is None
    assert only(
        writing.listing({"a.py": LISTING.encode()}) + header + ENVIRONMENT + RUN
    ).setup == writing.Setup(
        hardware="2 x H100",
        planned_hardware="2 x H100",
        torch_version="2.13.0",
        scale="tiny",
        data='my\n"text"',
        data_version="v",
        val_tokens=10_485_761,
        seed=7,
        code_version="c",
        build=code_of("ladder").build,
        track=1,
    )


def test_a_log_cut_anywhere_has_the_right_final_line_or_none():
    whole_from = RUN.index("1500ms") + len("1500ms")
    for length in range(len(RUN) + 1):
        finals = [log.final for log in reading.parse(RUN[:length].encode()) if log.final]
        assert finals == ([FINAL] if length >= whole_from else [])


def test_a_run_that_stopped_at_the_target_is_whole():
    early = RUN.replace("/2 ", "/9 ")
    assert only(early).final is None
    assert only(early + writing.footer(512.4)).final.val_loss == 3.2791
    assert only(early + "peak memory consumption: 512 MiB").peak_memory_mib == 512
    assert only(early + "step:3/9 train_time:2s\n" + writing.footer(1)).final is None


def test_runs_appended_to_one_file_are_told_apart():
    last = RUN.splitlines(keepends=True)[-1]
    text = ENVIRONMENT + RUN + last + last.replace("1500", "1600") + RUN + ENVIRONMENT
    finals = [log.final and log.final.train_time_s for log in reading.parse(text.encode())]
    assert finals == [1.5, 1.6, 1.5, None]


def test_runs_before_the_first_header_count():
    text = RUN + RUN + "import torch\n" + LISTING + writing.RULE + "\n" + ENVIRONMENT + RUN
    assert [log.final for log in reading.parse(text.encode())] == [FINAL] * 3


def test_a_stated_world_size_outranks_the_machines_gpus():
    stated = "Running on device_name=NVIDIA A40 with world_size=2\nUsing seed=7\n"
    before = ENVIRONMENT.replace("12.8", "12.8 on NVIDIA A40 with world_size 2")
    assert only(before + RUN).setup.hardware == "2 x NVIDIA A40"
    setup = only(ENVIRONMENT + stated + RUN).setup
    assert (setup.hardware, setup.seed) == ("2 x NVIDIA A40", 7)


def test_llm_c():
    log = only("s:0 tel:11.0\ns:0 trl:11.1 lr:0.1 norm:15.3\ns:9 trl:3.3 lr:0.0\ns:10 tel:3.27\n")
    assert log.final == reading.Line(step=10, steps=None, train_time_s=None, val_loss=3.27)


@pytest.mark.parametrize("name", ["tyler-step3.log", "tyler-step6.log", "modded-2026-06-11.log"])
def test_real_logs_have_sound_clocks(real_data, name):
    assert only((real_data / "logs" / name).read_text()).stalls == []


@given(st.lists(st.floats(0.01, 3), min_size=1, max_size=4), st.integers(4, 99), st.floats(16, 99))
def test_a_pause_is_a_stall_and_a_slower_stage_is_not(rates, at, pause_s):
    updates = [rate for rate in rates for _ in range(100)]
    steady = dict(enumerate(itertools.accumulate(updates, initial=0.0)))
    paused = {step: seconds + pause_s * (step >= at) for step, seconds in steady.items()}
    assert stalls.in_updates(steady, warmed_up=False) == []
    assert f"at step {at}" in stalls.in_updates(paused, warmed_up=True)[0]


def test_a_loss_that_is_no_number_is_kept():
    assert math.isnan(only(RUN.replace("3.2791", "nan")).final.val_loss)


def test_lines_are_upstreams():
    data = {"step": 1575, "steps": 1575, "train_time_s": 97.725, "val_loss": 3.27761}
    assert writing.format_line(Event(0, 0, "val", data)) == (
        "step:1575/1575 val_loss:3.2776 train_time:97725ms step_avg:62.05ms"
    )
    assert writing.format_line(Event(0, 0, "note", {"message": "hello"})) is None


@given(st.sampled_from(["train", "val"]), st.integers(0, 10**6), *[st.floats(0, 1e6)] * 2)
def test_what_is_written_reads_back(kind, step, seconds, loss):
    data = {"step": step, "steps": 10**6, "train_time_s": seconds, f"{kind}_loss": loss}
    line = reading.parse_line(writing.format_line(Event(0, 0, kind, data)))
    assert (line.step, line.steps) == (step, 10**6)
    assert line.train_time_s == pytest.approx(seconds, abs=1e-3)
    assert getattr(line, f"{kind}_loss") == pytest.approx(loss, abs=1e-4)


@given(st.lists(st.binary(max_size=20), min_size=2, max_size=2))
def test_garbage_between_lines_changes_nothing(garbage):
    first, second, third = RUN.encode().splitlines()
    text = b"\n".join([first, garbage[0], second, garbage[1], third])
    assert [log.final for log in reading.parse(text)] == [FINAL]
