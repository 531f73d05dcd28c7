import http.client
import os
import socket
import threading
import webbrowser
from pathlib import Path

import pytest

from speedrun_assets.traces import perfetto
from tests.support.cli import invoke
from tests.support.modal_server import modal_cloud  # noqa: F401
from tests.support.traces import annotations, event, gpu_step, strict_json, write_trace
from training_code.runs.files import sha256_of
from training_code.runs.trace_format import REGIONS

OLD, NEW = "tyler_step_3/" + "a" * 16, "ddp_basic/" + "b" * 16


@pytest.fixture
def home(tmp_path):
    volume = tmp_path / "home" / "ddp-traces"
    os.utime(write_trace(volume / OLD / "rank-0.pt.trace.json.gz", gpu_step()), (1, 1))
    for rank in range(2):
        events = [event("cpu_op", "[red]\x1b[31mmm", 0, 7 + rank)]
        write_trace(volume / NEW / f"rank-{rank}.pt.trace.json.gz", events)
    (volume / NEW / ".rank-2.pt.trace.json.gz.0.partial").touch()
    return volume.parent


def test_ls_lists_each_run_with_its_files(home):
    listed = invoke("traces", "ls", "--json", home=home).lines
    assert [(f"{t['asset']}/{t['fingerprint']}", len(t["files"])) for t in listed] == [
        (OLD, 1),
        (NEW, 2),
    ]
    table = invoke("traces", "ls", "ddp_basic", home=home).out
    assert NEW in table and OLD not in table


@pytest.mark.parametrize(
    "name", ["tyler_step_3", "tyler_step_3_traces", "a" * 16, OLD, f"home/ddp-traces/{OLD}"]
)
def test_show_finds_a_run_by_any_of_its_names(home, name):
    figures = invoke("traces", "show", name, "--json", home=home).json
    expected = {"rank": 0, "span_us": 100, "idle_us": 15, "compute_us": 60, "overlap_pct": 20}
    assert expected.items() <= figures.items()


def test_show_takes_the_newest_by_default_and_prints_names_as_text(home):
    shown = invoke("traces", "show", "--plot", "out/plot.png", home=home).out
    assert "The slowest is rank 1" in shown and r"[red]\x1b[31mmm" in shown
    assert (home.parent / "out/plot.png").read_bytes().startswith(b"\x89PNG")


def test_mistakes_are_refused_by_name(home):
    assert "nope.json is not a path" in invoke("traces", "show", "nope.json", home=home).refusal
    assert "for rank 5" in invoke("traces", "open", "--rank", 5, home=home).refusal
    (home / "empty").mkdir()
    assert "holds no .json" in invoke("traces", "show", home / "empty", home=home).refusal


def test_get_copies_a_runs_traces(home):
    invoke("traces", "get", "ddp_basic", "--to", "my traces", home=home)
    copies, stored = home.parent / "my traces" / NEW, home / "ddp-traces" / NEW
    assert len(list(copies.iterdir())) == 2
    assert all(path.read_bytes() == (stored / path.name).read_bytes() for path in copies.iterdir())


@pytest.mark.parametrize(
    ("args", "runs"), [([], {NEW}), (["--all"], {OLD, NEW}), (["tyler_step_3", "--all"], {OLD})]
)
def test_get_takes_the_newest_run_or_all_that_match(home, args, runs):
    copies = [
        Path(line["file"]) for line in invoke("traces", "get", *args, "--json", home=home).lines
    ]
    assert {str(copy.parent.relative_to(home.parent / "traces")) for copy in copies} == runs
    assert sorted(copies) == sorted(home.parent.glob("traces/*/*/*"))


def test_ls_get_and_show_work_on_modal(tmp_path, modal_cloud):  # noqa: F811
    content = write_trace(tmp_path / "t.json.gz", gpu_step()).read_bytes()
    modal_cloud.volume("ddp-traces").write(f"{OLD}/rank-0.pt.trace.json.gz", content)

    def traces(command):
        return invoke("traces", command, "--target", "modal", "--json", home=tmp_path / "home").json

    assert traces("ls")["dir"] == f"modal://ddp-traces/{OLD}"
    assert traces("show")["idle_us"] == 15
    copy = tmp_path / "traces" / OLD / "rank-0.pt.trace.json.gz"
    assert traces("get")["file"] == str(copy) and copy.read_bytes() == content
    assert not modal_cloud.calls


def test_open_serves_that_one_file_to_perfetto_on_loopback(home, monkeypatch):
    opened, replies = [], []

    def browse_then_interrupt(server):
        def get(path, host="127.0.0.1"):
            threading.Thread(target=server.handle_request).start()
            connection = http.client.HTTPConnection(*server.server_address)
            connection.request("GET", path, headers={"Host": host})
            reply = connection.getresponse()
            return reply.status, reply.getheader("Access-Control-Allow-Origin"), reply.read()

        own, other = (f"/rank-{rank}.pt.trace.json.gz" for rank in (1, 0))
        address = f"http://127.0.0.1:{server.server_port}{own}"
        assert opened == [f"https://ui.perfetto.dev/#!/?url={address}"]
        assert server.server_address[0] == "127.0.0.1"
        replies.extend([get(own), get(other), get("/"), get(own, host="another.test")])
        raise KeyboardInterrupt

    monkeypatch.setattr(webbrowser, "open", opened.append)
    monkeypatch.setattr(perfetto.TraceServer, "serve_forever", browse_then_interrupt)
    outcome = invoke("traces", "open", "ddp_basic", "--rank", 1, "--port", 0, home=home)

    assert (outcome.code, outcome.out.split()) == (0, opened)
    content = (home / "ddp-traces" / NEW / "rank-1.pt.trace.json.gz").read_bytes()
    assert replies[0] == (200, "https://ui.perfetto.dev", content)
    assert [reply[:2] for reply in replies[1:]] == [(404, None)] * 3


def test_open_says_what_to_do_when_the_port_is_taken(home):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        refusal = invoke("traces", "open", "--no-browser", "--port", port, home=home).refusal
    assert f"Port {port} cannot be used" in refusal and "drag" in refusal


@pytest.mark.exhaustive
def test_the_profiler_flag_gives_a_trace_per_rank_and_the_same_weights(tmp_path):
    home, run = tmp_path / "home", ("run", "tyler_step_3", "--procs", 2, "--json")

    def trained(*flags):
        lines = invoke(*run, *flags, home=home).lines
        return next(line for line in lines if line["asset"] == "tyler_step_3")

    plain = trained()
    assert not list(home.glob("ddp-traces/*/*/*"))
    profiled = trained("--profiler")
    assert profiled["reused"] and profiled["weights_sha256"] == plain["weights_sha256"]
    assert sha256_of(Path(plain["run_dir"], "model.safetensors")) == plain["weights_sha256"]

    traces = [strict_json(path) for path in home.glob("ddp-traces/tyler_step_3/*/*")]
    assert len(traces) == 2 and all(set(REGIONS) <= set(annotations(t)) for t in traces)
    ranks = invoke("traces", "show", "tyler_step_3", "--json", home=home).lines
    assert [(rank["rank"], rank["steps"]) for rank in ranks] == [(0, 4), (1, 4)]
    for rank in ranks:
        assert {region["name"] for region in rank["regions"]} == set(REGIONS)
        assert 0 < rank["compute_us"] < rank["span_us"] and rank["comm_us"] > 0
