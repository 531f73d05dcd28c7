"""A passing fault changes nothing: not a decision, not a result, and not the number of launches.

The client is the real one. The containers are left out, and the test writes what a job would.
"""

import contextlib
import functools
import itertools
import shutil
from unittest import mock

import pytest
from grpclib.client import UnaryUnaryMethod
from h2.exceptions import ProtocolError
from modal import exception
from modal._serialization import serialize
from modal_proto import api_pb2 as api

from modal_resources.cloud import calls, faults
from modal_resources.cloud.backend import ModalBackend
from modal_resources.cloud.calls import Reply
from modal_resources.planning.request import resolve
from tests.support.homes import finished, open_runner
from tests.support.language_jobs import write_shards
from tests.support.modal_server.faults import NO_PAYMENT_METHOD, PASSING, SPEND_LIMIT, STORAGE
from training_code.errors import SpeedrunError, UnavailableError
from training_code.recipes import EXPERIMENTS
from training_code.runs import codec, layout

pytestmark = pytest.mark.usefixtures("no_waits")
CLIENTS_FAULTS = [name for name in PASSING if name != "lost commit"]


class Site:
    """One run on Modal, and the four things that a user does to it."""

    def __init__(self, cloud, folder):
        self.cloud, self.folder = cloud, folder
        cloud.has_gpus = False
        self.settings = {"target": "modal", "gpu": "L4", "data": str(write_shards(folder))}
        self.run = finished(folder / "done", **self.settings)

    def open_runner(self, **settings):
        return open_runner(self.folder / "home", **self.settings | settings)

    def plan(self, runner=None):
        runner = runner or self.open_runner()
        return runner.plan(resolve(EXPERIMENTS["tyler_step_3"], runner.settings))

    def materialize(self, on_event):
        runner, reporter = self.open_runner(), mock.Mock()
        reporter.event.side_effect = lambda run, event: on_event(event)
        runner.carry_out(plans := self.plan(runner), reporter)
        return runner.results(plans)

    def copy_the_result(self):
        self.cloud.volume(str(layout.RUNS))
        path = self.run.id.path
        shutil.copytree(self.folder / "done" / path, self.cloud.file(path), dirs_exist_ok=True)

    def finish(self, event):
        if event.kind == "note":  # that it is queued
            self.copy_the_result()
            reply = serialize(codec.dumps(Reply()))
            self.holder.result = api.FunctionPutOutputsItem(
                result={"status": "GENERIC_STATUS_SUCCESS", "data": reply},
                data_format="DATA_FORMAT_PICKLE",
            )

    def submit_and_leave(self):
        with (
            pytest.raises(KeyboardInterrupt),
            mock.patch("modal_resources.dispatch._stop"),
        ):
            self.materialize(mock.Mock(side_effect=KeyboardInterrupt))

    @property
    def holder(self):
        """The one call that a ticket names. Any other was stopped before it could start."""
        notes = b"".join(self.cloud.dicts["speedrun-jobs"].values())
        (call,) = [call for call in self.cloud.calls if serialize(call.id) in notes]
        assert all(other.terminated for other in self.cloud.calls if other is not call)
        return call


def launch(site, begin):
    begin()
    assert site.materialize(site.finish) == [site.run]
    assert site.holder.result


def attach(site, begin):
    site.submit_and_leave()
    begin()
    assert [plan.decision.action for plan in site.plan()] == ["attach"]
    assert site.materialize(site.finish) == [site.run]
    assert site.cloud.calls == [site.holder]


def plan(site, begin):
    site.copy_the_result()
    other_seed = site.open_runner(seed=1)
    expected = site.plan(other_seed)
    begin()
    assert [(p.decision.action, p.decision.run) for p in site.plan()] == [("reuse", site.run.id)]
    assert site.plan(site.open_runner(seed=1)) == expected  # its estimate and its price too
    assert not site.cloud.calls


def cancel(site, begin):
    site.submit_and_leave()
    begin()
    backend = site.open_runner().backend
    backend.cancel(site.run.id)
    assert site.holder.terminated
    assert backend.ending(site.run.id).status == "stopped"
    assert site.cloud.calls == [site.holder]


@pytest.fixture
def site(modal_cloud, tmp_path):
    modal_cloud.rates = {"gpu_hour_cost_l4": "0.93"}
    return Site(modal_cloud, tmp_path)


@pytest.mark.parametrize("name", CLIENTS_FAULTS)
@pytest.mark.parametrize("action", [launch, attach, plan, cancel])
def test_each_kind_of_call_fails_once(site, action, name):
    cloud, fault, struck = site.cloud, PASSING[name], []

    def begin():
        cloud.requests.clear()
        struck.append(cloud.fail_each_kind_once(fault))

    action(site, begin)
    made = {*cloud.requests, *([STORAGE] if action is not cancel else [])}
    assert struck[0] >= set(filter(fault.can_strike, made))
    if not fault.after_acting:
        assert len(cloud.calls) <= 1


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["deadline", "rate limit"])
@pytest.mark.parametrize("action", [launch, attach, plan, cancel])
def test_each_call_in_turn_fails_once(modal_cloud, tmp_path, action, name):
    for position in itertools.count():
        faults_left = iter([*[None] * position, PASSING[name]])

        def fault_for(request, container, faults_left=faults_left):
            # Each file of the code is one request, and the sweep above has that kind.
            return None if request in (STORAGE, "MountPutFile") else next(faults_left, None)

        with modal_cloud.server.workspace() as cloud:
            begin = functools.partial(setattr, cloud, "fault_for", fault_for)
            action(Site(cloud, tmp_path / str(position)), begin)
        if list(faults_left):  # the action has fewer requests than that
            break
    assert position > 10


@pytest.mark.parametrize("name", ["storage 500", "storage 404", "rate limit"])
def test_a_run_that_cannot_be_read_is_neither_damaged_nor_absent(site, monkeypatch, name):
    site.copy_the_result()
    runner, fault = site.open_runner(), PASSING[name]
    assert runner.backend
    monkeypatch.setattr(faults, "TRIES", 2)
    site.cloud.fault_for = lambda request, _: fault if fault.can_strike(request) else None
    site.cloud.write(site.run.id.path / layout.ENDING, b"{}")
    for ask in (
        lambda: site.plan(runner),
        runner.runs.all,
        lambda: runner.runs.ending(site.run.id),
    ):
        with pytest.raises(UnavailableError, match="not answering"):
            ask()


@pytest.mark.parametrize(
    "error", [AttributeError(name="_write_appdata"), ProtocolError(), LookupError("unforeseen")]
)
def test_an_error_on_this_machine_never_passes_for_the_calls_end(site, monkeypatch, error):
    site.submit_and_leave()
    send, errors = UnaryUnaryMethod.__call__, [error] * 5  # more than the SDK's own tries

    async def fail(method, *args, **options):
        if method.name.endswith("FunctionGetOutputs") and errors:
            raise errors.pop()
        return await send(method, *args, **options)

    monkeypatch.setattr(UnaryUnaryMethod, "__call__", fail)
    with contextlib.nullcontext() if faults.passes(error) else pytest.raises(LookupError):
        assert site.plan()[0].decision.action == "attach"


def test_a_ticket_that_lapses_during_a_long_fault_is_taken_anew(site, monkeypatch):
    open_runs, lapses = ModalBackend._open_runs, [True]

    def slowly(backend, launch):
        with monkeypatch.context() as later:
            later.setattr(calls, "LEASE_S", 0 if lapses and lapses.pop() else 60)
            backend.is_live(site.run.id)  # as any `plan` would, meanwhile
        return open_runs(backend, launch)

    monkeypatch.setattr(ModalBackend, "_open_runs", slowly)
    assert site.materialize(site.finish) == [site.run]
    assert (lapses, site.cloud.calls) == ([], [site.holder])


@pytest.mark.parametrize("fault", [SPEND_LIMIT, NO_PAYMENT_METHOD])
def test_a_refusal_over_billing_is_not_waited_out(site, fault):
    site.cloud.fault_for = lambda request, _: fault if fault.can_strike(request) else None
    with pytest.raises(SpeedrunError, match="limits and billing") as refusal:
        site.materialize(site.finish)
    assert fault.text.rstrip(".") in str(refusal.value)
    assert site.cloud.requests.count(fault.requests) == 1
    assert [plan.decision.action for plan in site.plan()] == ["start"]


def test_no_connection_is_told_after_the_sdks_own_minute_and_names_the_proxy(
    modal_cloud, tmp_path, monkeypatch
):
    lost = exception.ConnectionError("Could not connect to the Modal server.")  # grpc_utils.py
    monkeypatch.setattr("modal.Client.from_env", connect := mock.Mock(side_effect=lost))
    monkeypatch.setattr("urllib.request.getproxies", lambda: {"all": "socks5://me:secret@proxy"})
    monkeypatch.delenv("MODAL_DISABLE_API_PROXY")
    with pytest.raises(UnavailableError, match="the proxy in all_proxy") as raised:
        ModalBackend(tmp_path, "me")
    assert connect.call_count == 1 and "secret" not in str(raised.value)
