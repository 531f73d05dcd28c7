"""What `make gpu-model` charges and refuses. It needs the environment which that command makes."""

import json
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PYTHON = ROOT / ".venv-cuda/bin/python"

pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.skipif(not PYTHON.exists(), reason="run `make gpu-model` first"),
]


@pytest.fixture(scope="module")
def outcomes():
    command = [PYTHON, "-m", "tests.support.null_gpu_cases"]
    return json.loads(subprocess.check_output(command, cwd=ROOT))


def test_our_kernel_is_charged_its_bytes_and_flops(outcomes):
    tokens, width, neurons = 4096, 768, 3072
    flops = 2 * tokens * width * neurons
    forward_bytes = 2 * (tokens * width + neurons * width + tokens * neurons)
    assert outcomes["mlp"]["relu2_matmul"] == {
        "launches": 2,
        "bytes": 2 * forward_bytes + 2 * tokens * neurons,  # backward also reads the squares
        "flops": 2 * flops,
        "seconds": pytest.approx(2 * (flops / 650e12 + 2e-6)),
    }


@pytest.mark.parametrize(
    ("case", "refusal"),
    [
        ("graph break", "graph breaks (1)"),
        ("host wait", "host waits (1)"),
        ("pageable copy", "pageable copies (1)"),
        ("unknown kernel", "uncharged launches (1)"),
        ("oversized tiles", "out of resource: shared memory"),
    ],
)
def test_a_fault_fails_it(outcomes, case, refusal):
    assert refusal in outcomes[case]
