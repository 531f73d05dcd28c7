"""What reaches Modal when a job is launched. The jobs stay in the queue."""

import base64
import re
from dataclasses import replace
from pathlib import Path

import pytest

from modal_resources.backend import Environment
from modal_resources.cloud import images
from modal_resources.cloud.backend import ModalBackend
from tests.support.launches import job
from tests.support.modal_launches import launch
from training_code.errors import SpeedrunError

DOCKERFILE = Path(images.__file__).with_name("Dockerfile")
TORCH = "filelock==.* psutil==.* numpy==.* safetensors==.* torch==2.13.0 .*wandb=="


@pytest.fixture
def request_for(modal_cloud, backend):
    modal_cloud.has_gpus = False

    def submit(*jobs, **settings):
        jobs = jobs or [job(f"asset_{len(modal_cloud.calls)}")]
        assert backend.submit(launch(*jobs, **settings))
        return modal_cloud.calls[-1]

    return submit


def assert_steps(call, *patterns):
    assert re.search(".*".join(patterns), "\n".join(call.image_steps), re.DOTALL), call.image_steps


def test_eight_h100s(modal_cloud, request_for):
    modal_cloud.secrets |= {"wandb-secret": {"WANDB_API_KEY": "w"}, "HF_TOKEN": {"HF_TOKEN": "h"}}
    call = request_for(gpu="H100:8")
    function, resources = call.function, call.function.resources

    assert call.app.description == "tyler-nanogpt-speedrun"
    assert (resources.gpu_config.gpu_type, resources.gpu_config.count) == ("H100", 8)
    assert (resources.milli_cpu, resources.memory_mb) == (16_000, 128 * 1024)
    assert (resources.rdma, function._experimental_group_size) == (False, 0)
    assert function.timeout_secs == 24 * 3600
    assert function.single_use_containers
    assert function.retry_policy.retries == 0
    assert {mount.mount_path: mount.volume_id for mount in function.volume_mounts} == {
        "/speedrun/fineweb-data": "vo-fineweb-data",
        "/speedrun/ddp-traces": "vo-ddp-traces",
        "/speedrun/speedrun-runs": "vo-speedrun-runs",
    }
    assert call.env == {"WANDB_API_KEY": "w", "HF_TOKEN": "h", "SPEEDRUN_HOME": "/speedrun"}
    assert_steps(call, r"^FROM python:3\.12", "build-essential", r"uv:\d", TORCH)
    assert not re.search("ray|flash|transformers", " ".join(call.image_steps))


@pytest.mark.parametrize("launcher", ["torchrun", "ray"])
def test_two_nodes(request_for, launcher):
    call = request_for(gpu="H100:8", nodes=2, launcher=launcher, timeout_s=3600)
    function, resources = call.function, call.function.resources

    assert (resources.rdma, function._experimental_group_size) == (True, 2)
    assert (resources.gpu_config.gpu_type, resources.gpu_config.count) == ("H100", 8)
    assert (resources.milli_cpu, resources.memory_mb) == (16_000, 128 * 1024)
    assert function.timeout_secs == 3600 + 300
    assert len(function.volume_mounts) == 3
    assert_steps(call, r"^FROM nvidia/cuda:13\.0\.\d-devel", "libibverbs1", TORCH)
    assert (" ray==" in " ".join(call.image_steps)) == (launcher == "ray")


def test_a_cluster_asks_for_rdma_only_on_gpus_that_have_it(request_for):
    clusters = {gpu: request_for(gpu=gpu, nodes=2) for gpu in ("A10:4", "L40S:8", "B200+:8")}
    assert [gpu for gpu, call in clusters.items() if call.function.resources.rdma] == ["B200+:8"]


@pytest.mark.parametrize(
    ("variable", "value", "mode"),
    [
        ("WANDB_MODE", "disabled", "disabled"),
        ("WANDB_DISABLED", "true", "disabled"),
        ("WANDB_MODE", "offline", "offline"),
    ],
)
def test_wandb_can_be_switched_off(modal_cloud, request_for, monkeypatch, variable, value, mode):
    modal_cloud.secrets["wandb-secret"] = {"WANDB_API_KEY": "w", "WANDB_MODE": "online"}
    monkeypatch.setenv(variable, value)
    assert request_for().env == {"WANDB_MODE": mode, "SPEEDRUN_HOME": "/speedrun"}


def test_a_missing_secret_is_left_out(modal_cloud, request_for):
    modal_cloud.secrets["HF_TOKEN"] = {"HF_TOKEN": "h"}
    assert request_for().env.keys() == {"HF_TOKEN", "SPEEDRUN_HOME"}


def test_modals_own_timeout_backs_up_the_cost_cap(request_for):
    assert request_for(usd_per_s=0.01, max_cost_usd=20).function.timeout_secs == 2000 + 300


def test_extras_and_packages_are_layers_on_top(request_for):
    environment = Environment(extras=("flash-attention-3", "transformers"), packages=("scipy>=1",))
    call = request_for(environment=environment)
    assert_steps(call, TORCH, r"flash_attn_3-3\.0\.0", "transformers==", "'scipy>=1'")


def test_the_code_is_mounted_and_so_rebuilds_no_image(modal_cloud, request_for):
    call = request_for()
    mounted = {file.filename for m in call.function.mount_ids for file in modal_cloud.mounts[m]}
    assert {"/root/training_code/loop.py", "/root/modal_resources/cloud/container.py"} <= mounted
    assert not [name for name in mounted if re.search("speedrun_assets|__pycache__", name)]
    assert not [step for step in call.image_steps if step.startswith("# context")]


def test_the_supplied_dockerfile_installs_what_the_default_image_does(request_for):
    call = request_for(environment=Environment(dockerfile=DOCKERFILE.read_text()))
    base, rdma = "FROM nvidia/cuda:13.0.2-devel-ubuntu24.04", " ".join(images.RDMA_LIBRARIES)
    direct = [p for p in images.pins("training") if re.match("numpy|safetensors|torch|wandb", p)]
    assert_steps(call, base, rdma, " ".join(direct), " ".join(images.pins("supervising")))


def test_a_dockerfile_can_copy_a_scripts_files(request_for):
    files = {name: base64.b64encode(b"numpy").decode() for name in ("needs.txt", "train.py")}
    environment = Environment(dockerfile="FROM python:3.12\nCOPY needs.txt /needs.txt\n")
    call = request_for(replace(job("fork", script=True), files=files), environment=environment)
    context = [step.split()[2] for step in call.image_steps if step.startswith("# context")]
    assert context == ["/needs.txt"]


def test_images_pin_every_package_at_the_version_that_is_tested(request_for):
    constraints = (Path(__file__).parents[3] / "constraints.txt").read_text()
    tested = dict(re.findall(r"(\S+)==(\S+)", constraints.lower().replace("_", "-")))
    extras = Environment(extras=("flash-attention-3", "transformers"))
    call = request_for(environment=extras, launcher="ray")
    installs = [step for step in call.image_steps if "/.uv/uv pip install" in step]
    assert len(installs) == 5
    assert all("--no-deps" in step for step in installs)

    pins = [pin.split("==") for file in images.PINS.iterdir() for pin in images.pins(file.stem)]
    versions = {(pin[0], pin[1]) for pin in pins if len(pin) == 2}
    assert len(versions) == len(dict(versions)), "two layers disagree"
    assert {(name, tested.get(name, version)) for name, version in versions} == versions
    assert {"triton", "nvidia-nccl-cu13", "cwevals"} <= dict(versions).keys()


def test_a_failed_image_build_starts_nothing_and_holds_nothing(modal_cloud, backend, request_for):
    with pytest.raises(SpeedrunError, match=r"(?s)could not build.*no-such-thing.*image logs im-"):
        request_for(job("a"), environment=Environment(packages=("no-such-thing",)))
    assert not modal_cloud.calls
    assert not backend.is_live(job("a").run)
    request_for(job("a"))


def test_missing_credentials_are_refused_without_a_request(modal_cloud, monkeypatch, tmp_path):
    monkeypatch.delenv("MODAL_TOKEN_ID")
    monkeypatch.delenv("MODAL_TOKEN_SECRET")
    with pytest.raises(SpeedrunError, match="modal token new"):
        ModalBackend(tmp_path, "me")
    assert not modal_cloud.requests
