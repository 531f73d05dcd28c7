import json
import shutil
from types import SimpleNamespace

import pytest
from grpclib import GRPCError, Status

from tests.support.cli import invoke, speedrun
from tests.support.modal_server import modal_cloud, storage_rpcs  # noqa: F401


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


@pytest.fixture
def cloud(modal_cloud):  # noqa: F811
    return modal_cloud


def findings(outcome):
    return {found["check"]: found for found in map(json.loads, outcome.out.splitlines())}


def test_an_account_is_described_with_what_mends_it_and_left_alone(cloud, home):
    cloud.volume("fineweb-data")
    cloud.secrets["HF_TOKEN"] = {"HF_TOKEN": "h"}
    outcome = invoke("doctor", "--json", home=home)
    found = findings(outcome)

    assert outcome.code == 0
    for check in ("credentials", "volume fineweb-data", "secret HF_TOKEN"):
        assert (found[check]["status"], found[check]["mend"]) == ("ok", None)
    assert found["volume ddp-traces"]["mend"] == "modal volume create ddp-traces"
    assert "modal secret create wandb-secret WANDB_API_KEY" in found["secret wandb-secret"]["mend"]
    assert "GPUs need a payment method" in found["billing"]["detail"]
    assert (list(cloud.volumes), cloud.apps) == (["fineweb-data"], {})


@pytest.mark.parametrize(
    ("options", "code"),
    [((), 0), (("--target", "modal"), 1), (("--gpu", "L4"), 1), (("--cloud",), 1)],
)
def test_missing_credentials_fail_only_those_who_need_them(home, options, code):
    outcome = invoke("doctor", *options, home=home)
    assert outcome.code == code
    assert "modal token new" in outcome.out


def test_rejected_credentials(cloud, home):
    outcome = speedrun("doctor", "--json", "--target", "modal", home=home, MODAL_TOKEN_SECRET="old")
    found = findings(outcome)["credentials"]
    assert (outcome.code, found["status"], found["mend"]) == (1, "failed", "modal token new")
    assert "did not accept" in found["detail"]


def test_a_full_disk_and_a_missing_compiler(home, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2**20))
    outcome = invoke("doctor", "--json", home=home, CXX="no-such-compiler")
    found = findings(outcome)
    assert (outcome.code, found["disk"]["mend"]) == (1, "speedrun prune")
    assert found["compiler"]["status"] == "warning"
    assert "install" in found["compiler"]["mend"]


@pytest.mark.parametrize(("gpu", "message"), [("H100:8", "one GPU"), ("H10", "Did you mean")])
def test_a_bad_gpu_is_refused(home, gpu, message):
    assert message in invoke("doctor", "--gpu", gpu, home=home).refusal


@pytest.mark.soak
def test_the_gpu_check_runs_on_modal_and_its_failure_is_the_doctors(cloud, home):
    cloud.container_env["CUDA_VISIBLE_DEVICES"] = ""
    outcome = invoke("doctor", "--gpu", "H100", "--json", home=home)

    (call,) = cloud.calls
    gpu = call.function.resources.gpu_config
    assert (gpu.gpu_type, gpu.count, call.function.timeout_secs) == ("H100", 1, 1800)
    assert call.function.resources.milli_cpu == 8000
    assert "at most about $2.42" in outcome.err  # half an hour of the GPU, 8 cores and 64 GiB
    assert "no gpu" in outcome.err.lower()
    assert (outcome.code, findings(outcome)["gpu H100"]["status"]) == (1, "failed")


@pytest.mark.parametrize(
    ("version", "contrary"), [pytest.param("V1", False, marks=pytest.mark.exhaustive), ("V2", True)]
)
def test_the_service_is_tried_on_cpus_in_scratch_objects_that_go(cloud, home, version, contrary):
    cloud.volume_version, cloud.contrary = f"VOLUME_FS_VERSION_{version}", contrary
    outcome = invoke("doctor", "--cloud", home=home)

    assert outcome.code == 0, outcome.out
    title, _, *rows = outcome.out.partition("\n\n")[2].splitlines()
    assert "modal 1.7" in title
    assert [row.split()[0] for row in rows] == ["ok"] * 14
    assert "InvalidError: No such file or directory." in outcome.out
    assert (len(cloud.calls), cloud.gpu_calls, cloud.volumes, cloud.dicts) == (2, [], {}, {})
    assert all(call.result for call in cloud.calls)


def test_an_answer_that_we_do_not_expect_fails_and_is_quoted(cloud, home, monkeypatch):
    async def refuse(self, request):
        raise GRPCError(Status.FAILED_PRECONDITION, "something new")

    monkeypatch.setattr(storage_rpcs.StorageRpcs, "VolumeRemoveFile", refuse)
    outcome = invoke("doctor", "--cloud", "--json", home=home)
    failed = {k: f["detail"] for k, f in findings(outcome).items() if f["status"] == "failed"}
    assert outcome.code == 1
    assert failed == dict.fromkeys(
        ["removing a missing file is harmless", "a folder is removed"],
        "ConflictError: something new",
    )
    assert not (cloud.volumes or cloud.dicts)
