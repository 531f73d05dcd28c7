import gzip
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from speedrun_assets.traces import intervals, reading
from speedrun_assets.traces.analysis import Operation, Region
from speedrun_assets.traces.intervals import Span
from speedrun_assets.traces.summary import summarize
from tests.support.traces import event, gpu_step, write_trace
from training_code.errors import SpeedrunError


def only_rank(path):
    [rank] = summarize([path]).ranks
    return rank


def test_real_traces_give_their_known_figures(real_data):
    for name, expected in json.loads((real_data / "traces/expected.json").read_text()).items():
        [figures] = summarize([real_data / "traces" / name]).figures()
        assert {key: figures[key] for key in expected["interval_union"]} == expected[
            "interval_union"
        ]
        assert (figures["rank"], figures["steps"]) == (
            expected["rank"],
            len(expected["cpu_step_us"]),
        )


def test_a_gpu_trace_counts_each_moment_once_and_kernels_by_their_launch(tmp_path):
    rank = only_rank(write_trace(tmp_path / "t.json.gz", gpu_step()))
    assert (rank.span_us, rank.idle_us, rank.compute_us, rank.transfer_us) == (100, 15, 60, 5)
    assert (rank.comm_us, rank.overlap_us, rank.overlap_pct) == (25, 5, 20)
    assert rank.regions == (
        Region("data_movement", 10, 5, 5),
        Region("forward", 10, 30, 0),
        Region("backward", 30, 30, 10),
        Region("sync_grads", 10, 25, 0),
    )
    assert rank.top[:2] == (Operation("gemm", 2, 60), Operation("ncclDevKernel_AllReduce", 1, 25))


def test_a_cpu_trace_counts_operators_less_their_children_and_gloo_as_communication(tmp_path):
    events = [
        event("user_annotation", "ProfilerStep#1", 0, 100),
        event("user_annotation", "forward", 0, 50),
        event("cpu_op", "aten::linear", 10, 30),
        event("cpu_op", "aten::mm", 15, 20),
        event("cpu_op", "c10d::allreduce_", 50, 5),
        event("user_annotation", "gloo:all_reduce", 55, 35, tid=2),
        event("cpu_op", "aten::copy_", 56, 4, tid=2),
        event("cpu_op", "aten::add_", 80, 15),
    ]
    rank = only_rank(write_trace(tmp_path / "t.json", events))
    assert (rank.device, rank.span_us, rank.idle_us, rank.compute_us) == ("CPU", 100, 25, 45)
    assert (rank.comm_us, rank.overlap_pct) == (40, 25)
    assert [(op.name, op.time_us) for op in rank.top[:3]] == [
        ("aten::mm", 20),
        ("aten::add_", 15),
        ("aten::linear", 10),
    ]


@pytest.mark.parametrize(
    "extra, sentence",
    [
        ([], "compute: it fills 60% of the time, most of all in forward, and gemm takes longest"),
        ([event("kernel", "ncclKernel", 100, 100)], "communication: .* 60% of the time, and 4%"),
        ([event("kernel", "late", 399, 1)], "the host: the GPU is idle for 78% .* during backward"),
        ([event("gpu_memcpy", "HtoD", 100, 100)], "memory transfers: .* 52% of the time"),
    ],
)
def test_the_sentence_names_the_largest_share(tmp_path, extra, sentence):
    assert re.search(
        sentence, summarize([write_trace(tmp_path / "t", gpu_step() + extra)]).bottleneck
    )


def test_the_slowest_rank_is_the_one_that_the_others_wait_for(tmp_path):
    for name, rank, work in [("a", 2, 30), ("b", 10, 90), ("c", 0, 50)]:
        kernels = [event("kernel", "gemm", 0, work), event("kernel", "nccl", work, 100 - work)]
        write_trace(tmp_path / f"{name}.json", kernels, distributedInfo={"rank": rank})
    summary = summarize([tmp_path])
    assert [rank.rank for rank in summary.ranks] == [0, 2, 10] and summary.slowest.rank == 10


@pytest.mark.parametrize(
    "content",
    [
        b'[{"name": "mm", "ph": "X", "ts": 1, "dur": 7, "tid": 1, "pid": "CPU functions"}]',
        b'\xef\xbb\xbf{"traceEvents": [{"ph": "X", "cat": "Kernel", "ts": 1, "dur": 7}]}',
        b'{"traceEvents": [{"ph": "X", "cat": "cpu_op", "name": "C:\\d\\\\x\n\xff", "ts": 1.5,'
        b' "dur": 7, "args": {"value": NaN, "Process Group Description": , "a": 1}}]}',
    ],
)
def test_what_earlier_profilers_wrote_is_read(tmp_path, content):
    (tmp_path / "worker_rank3.json").write_bytes(content)
    rank = only_rank(tmp_path)
    assert (rank.rank, rank.compute_us) == (3, 7)


WHOLE = json.dumps({"traceEvents": gpu_step()}).encode()


@pytest.mark.parametrize(
    "content, cause",
    [
        (WHOLE[:-20], "is damaged"),
        (gzip.compress(WHOLE)[:-9], "is damaged"),
        (gzip.compress(WHOLE)[:-8] + bytes(8), "is damaged"),
        (WHOLE.replace(b'"dur": 30', b'"dur": NaN'), "is damaged: an event has 'NaN' for a time"),
        (WHOLE.replace(b'"dur": 30', b'"dur": 1e999999'), "is damaged"),
        (b"", "is not a PyTorch trace"),
        (b"\x89PNG", "is not a PyTorch trace"),
        (b'{"val_loss": 3.28}', "is not a PyTorch trace"),
        (b"[" * 100_000, "is not a PyTorch trace"),
        (json.dumps([event("devtools.timeline", "Paint", 0, 5)]).encode(), "is not a PyTorch"),
        (gzip.compress(b"[" + b" " * 2**22), "holds more than 2 MiB"),
    ],
    ids=range(11),
)
def test_a_bad_file_among_good_ones_is_named(tmp_path, monkeypatch, content, cause):
    monkeypatch.setattr(reading, "MAX_BYTES", 2**21)
    write_trace(tmp_path / "rank-0.json.gz", gpu_step())
    (tmp_path / "rank-1.json.gz").write_bytes(content)
    with pytest.raises(SpeedrunError, match=rf"rank-1\.json\.gz {cause}"):
        summarize([tmp_path])


def test_names_stay_text_in_markdown_and_in_the_plot(tmp_path):
    name = "<img src=x>|[a](b) $\\frac$ \x1b[31m"
    events = [event("user_annotation", name, 0, 9), event("cpu_op", name, 0, 9)]
    summary = summarize([write_trace(tmp_path / "t.json", events, droppedEvents=1200)])
    assert r"\<img src=x>\|\[a\](b)" in summary.markdown() and "\x1b" not in summary.markdown()
    assert "1,200 shortest events were left out" in summary.markdown()
    assert summary.plot().startswith(b"\x89PNG")


SPANS = st.lists(
    st.builds(
        lambda start, length, name: Span(start, start + length, name),
        *(st.integers(-20, 20), st.integers(0, 15), st.sampled_from("abc")),
    ),
    max_size=8,
)


def moments(spans):
    return [moment for span in spans for moment in range(span[0], span[1])]


@given(SPANS, SPANS)
def test_interval_arithmetic_agrees_with_sets(first, second):
    assert moments(intervals.union(first)) == sorted(set(moments(first)))
    both = set(moments(first)) & set(moments(second))
    assert intervals.overlap(intervals.union(first), intervals.union(second)) == len(both)


@given(SPANS)
def test_each_moment_belongs_to_the_span_that_began_last(spans):
    expected = {at: span.name for span in intervals.nested(spans) for at in moments([span])}
    pieces = intervals.own_time(spans)
    assert [(at, p.name) for p in pieces for at in moments([p])] == sorted(expected.items())


ODD = st.none() | st.booleans() | st.floats() | st.text(max_size=3) | st.lists(st.integers())
EVENTS = st.builds(
    lambda sound, odd: sound | odd,
    st.builds(
        event,
        st.sampled_from(["kernel", "cpu_op", "user_annotation", "gpu_memset", "cuda_runtime"]),
        st.sampled_from(["forward", "ProfilerStep#1", "gloo:x", "nccl", "c10d::x", "mm"]),
        st.integers(-5, 20),
        st.integers(-1, 9),
        tid=st.integers(1, 2),
        correlation=st.integers(0, 2),
    ),
    st.just({}) | st.dictionaries(st.sampled_from(["ph", "cat", "name", "ts", "args"]), ODD),
)


@given(st.binary(max_size=40) | st.lists(EVENTS).map(lambda events: json.dumps(events).encode()))
def test_any_file_gives_figures_that_add_up_or_a_message(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "any-trace.json"
    path.write_bytes(content)
    try:
        summary = summarize([path])
    except SpeedrunError as error:
        assert path.name in str(error)
        return
    [rank] = summary.ranks
    parts = (rank.compute_us, rank.exposed_comm_us, rank.transfer_us, rank.idle_us)
    assert min(parts) >= 0 and sum(parts) == pytest.approx(rank.span_us, abs=1e-3)
    assert json.dumps(summary.figures(), allow_nan=False) and summary.markdown()


@pytest.mark.parametrize("name", ["host_{pid}.{time}.pt.trace.json", "step_{time}/{pid}.json"])
@pytest.mark.parametrize("knows_its_rank", [True, False])
def test_two_cycles_of_two_ranks_are_two_ranks(tmp_path, name, knows_its_rank):
    for rank, pid in enumerate((70, 71)):
        header = {"distributedInfo": {"rank": rank}} if knows_its_rank else {}
        for time in (1000, 9000):
            events = [*gpu_step(), event("cpu_op", "mm", 11, 1)]
            events = [each | {"pid": pid, "ts": each["ts"] + time} for each in events]
            write_trace(tmp_path / name.format(pid=pid, time=time), events, **header)

    summary = summarize([tmp_path])

    shown = [
        (r["rank"], r["cycles"], r["steps"], r["span_us"], r["idle_us"]) for r in summary.figures()
    ]
    assert shown == [(0, 2, 2, 200, 30), (1, 2, 2, 200, 30)]
    first = summary.ranks[0]
    assert vars(first.top[0]) == {"name": "gemm", "calls": 4, "time_us": 120}
    assert [region.gpu_us for region in first.regions if region.name == "forward"] == [60]
    assert first.timeline.communication == [(75_000, 100_000), (175_000, 200_000)]


def test_two_jobs_traces_are_not_taken_for_cycles(tmp_path):
    for name, pid in (("run1", 70), ("run2", 71), ("other", 71)):
        events = [event("cpu_op", "mm", 0, 1) | {"pid": pid}]
        write_trace(tmp_path / f"{name}.json", events, distributedInfo={"rank": 0})
    assert [rank.cycles for rank in summarize([tmp_path]).ranks] == [1, 1, 1]
