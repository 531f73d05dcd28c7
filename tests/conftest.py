"""Keeps every test off the network, out of the user's folders and away from their accounts."""

import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

for name in list(os.environ):
    if name.startswith(("SPEEDRUN_", "DAGSTER_", "WANDB_", "MODAL_")) or name == "ENABLE_PROFILER":
        del os.environ[name]
os.environ.update(
    DAGSTER_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    RAY_USAGE_STATS_ENABLED="0",
    OMP_NUM_THREADS="1",  # two tests run at once, and threads that share a core spin for each other
    WANDB_ERROR_REPORTING="false",
    MODAL_CONFIG_PATH=os.devnull,
    MODAL_SERVER_URL="http://127.0.0.1:9",
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-processes", action="store_true", help="skip tests that start one")


def pytest_configure(config):
    if config.getoption("--no-processes"):
        config.pluginmanager.register(NoProcesses())


class NoProcesses:
    """Ends a test as it is about to start a process, so that no list of them can go stale."""

    def __init__(self):
        self.watching = self.tripped = False
        sys.addaudithook(self.audit)

    def audit(self, event, arguments):
        if self.watching and event in ("subprocess.Popen", "os.fork", "_posixsubprocess.fork_exec"):
            self.tripped = True
            pytest.skip("starts a process")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item):
        if "modal_cloud" in item.fixturenames:  # its own threads start the containers
            pytest.skip("starts a process")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self):
        self.watching, self.tripped = True, False
        try:
            return (yield)
        finally:
            self.watching = False

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item):
        report = yield
        if self.tripped and report.failed:  # the code under test caught the skip
            report.outcome, report.longrepr = "skipped", (str(item.path), 0, "starts a process")
        return report


@pytest.fixture(scope="session")
def real_data():
    """Real documents, traces and logs, which are not part of the repository."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("REAL_TEST_DATA", default))
    if not folder.is_dir():
        pytest.skip("needs real sample data: point REAL_TEST_DATA at it")
    return folder


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


@pytest.fixture
def no_hub(monkeypatch):
    """For tests that name the hub's data and never read it."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
