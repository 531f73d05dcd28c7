"""What every asset does around its own work, as a step of a Dagster run."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import dagster as dg
import filelock
from dagster._core.execution.plan.outputs import StepOutputData, StepOutputHandle

from speedrun_assets import abandoned
from speedrun_assets.assets import data
from speedrun_assets.assets.check_results import check_spec
from speedrun_assets.assets.declaration import OUTPUTS, SESSION, Asset, Namespace
from speedrun_assets.assets.session import AssetSession
from speedrun_assets.reports.markup import plain
from speedrun_assets.shown import latest
from training_code.errors import SpeedrunError, explain

_TALLY = ".dagster/speedrun_tally"  # the UI hides tags that begin so


def define(asset: Asset, space: Namespace) -> dg.AssetsDefinition:
    def materialize(context: dg.AssetExecutionContext, **inputs: Any) -> Iterator[Any]:
        session: AssetSession = getattr(context.resources, space.name(SESSION))
        session.context = context
        with _readable_failure(asset, session), _turn(session):
            _admit(asset, session, inputs)
            for event in asset.work(session):
                yield from _as_observation(event, context) if _is_old(event, context) else [event]
            yield from _skip_unevaluated(context)

    # The corpus is an input of all that read it, so that any of them can be selected alone.
    takes_corpus = space.corpus and asset.reads_shards
    return dg.asset(
        materialize,
        ins={"corpus": dg.AssetIn(space.corpus)} if takes_corpus else None,
        deps=[*map(space.key, asset.deps)],
        required_resource_keys={space.name(SESSION)},
        io_manager_key=space.name(OUTPUTS),
        retry_policy=space.retry_policy,
        automation_condition=asset.automation_condition,
        **_spec(asset, space),
    )


def _spec(asset: Asset, space: Namespace) -> dict[str, Any]:
    return {
        "key": space.key(asset.name),
        "description": asset.description,
        "group_name": space.name(asset.group),
        "kinds": asset.kinds,
        "code_version": asset.code_version,
        "check_specs": [check_spec(check, space.key(asset.name)) for check in asset.checks],
    }


class Stopped(dg.DagsterExecutionInterruptedError, dg.DagsterError):
    """Dagster retries a plain interruption, which would start a terminated job again."""


@contextmanager
def _readable_failure(asset: Asset, session: AssetSession) -> Iterator[None]:
    """With its cause and no traceback. Only a passing fault may be retried."""
    try:
        yield
    except (SpeedrunError, OSError) as error:
        if not session.refusal:  # which is the command's failure, and no asset's
            session.display.failure(asset.name, explain(error))
        raise _failure(error) from None
    except dg.DagsterExecutionInterruptedError:
        if session.is_terminated:  # so this process is Dagster's worker, and about to end
            sys.tracebacklimit = 0  # or two stack traces would bury what to do next
        raise Stopped(session.last_warning or "Stopped. Materialize it again to go on.") from None


def _failure(error: SpeedrunError | OSError) -> dg.Failure:
    known = error if isinstance(error, SpeedrunError) else SpeedrunError()
    facts = {name: dg.MetadataValue.text(plain(fact)) for name, fact in known.facts.items()}
    return dg.Failure(plain(explain(error)), metadata=facts, allow_retries=known.passing)


@contextmanager
def _turn(session: AssetSession) -> Iterator[None]:
    """Steps in processes of their own hand on what has been spent, and whether to go on.

    Where they spend money they take turns, so that one cap holds for them all.
    """
    if not session.is_alone:
        yield
        return
    runner, instance, run_id = session.runner, session.context.instance, session.context.run.run_id
    step = "" if runner.settings.target == "modal" else session.context.op.name
    with filelock.FileLock(runner.settings.home_path / "locks" / "steps" / f"{run_id}{step}"):
        runner.tally = instance.get_run_by_id(run_id).tags.get(_TALLY, runner.tally)
        before = runner.tally
        try:
            yield
        finally:
            if runner.tally != before:
                instance.add_run_tags(run_id, {_TALLY: runner.tally})


def _admit(asset: Asset, session: AssetSession, inputs: dict[str, Any]) -> None:
    """Refuses the whole run if any asset is set up wrongly, or if all cost too much."""
    if session.refusal and not getattr(session.refusal, "passing", False):
        raise session.refusal
    try:
        if session.select(asset.name, inputs) or session.refusal:
            session.refusal = None
            abandoned.take_over(session.context)
            if session.runner.settings.target == "modal":
                session.still_to_run().require_budget()
            for name in data.unselected(session):
                _materialize_apart(data.data_asset(name), session)
    except (SpeedrunError, OSError) as error:
        session.refusal = error
        raise


def _materialize_apart(asset: Asset, session: AssetSession) -> None:
    """In a Dagster run of its own, since a step can record no other asset's checks."""
    outer, space, errors = session.context, session.space, []

    def materialize(context: dg.AssetExecutionContext) -> Iterator[Any]:
        try:
            yield from asset.work(replace(session, context=context))
        except (SpeedrunError, OSError) as error:
            errors.append(error)
            raise _failure(error) from None

    deps = [space.corpus] if space.corpus and asset.reads_shards else []
    try:
        dg.materialize(
            [dg.asset(materialize, deps=deps, **_spec(asset, space))],
            instance=outer.instance,
            run_config={"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}},
            tags={
                name: tag for name, tag in outer.run.tags.items() if name.startswith("speedrun/")
            },
        )
    except dg.DagsterError as error:  # as when its check fails
        raise SpeedrunError(str(error)) from None
    except dg.Failure:
        raise errors[0] from None
    # Dagster noted the versions of this step's inputs as it began.
    outer.get_step_execution_context().wipe_input_asset_version_info(space.key(asset.name))


def _skip_unevaluated(context: dg.AssetExecutionContext) -> Iterator[dg.Output[None]]:
    """Dagster wants an output of every check. With no result beside it, it shows as skipped."""
    step = context.get_step_execution_context()
    for name in context.assets_def.check_specs_by_output_name:
        if not step.has_seen_output(name):
            yield dg.Output(None, name)


def _is_old(event: object, context: dg.AssetExecutionContext) -> bool:
    """It is a reused result that the asset's page shows already, in full and as in sync.

    The page passes over observations, so a new entry, such as a gain, takes a materialization.
    """
    if not (isinstance(event, dg.MaterializeResult) and (event.metadata or {}).get("reused")):
        return False
    key, instance = context.asset_key, context.instance
    page, provenance = latest(instance, key), context.get_asset_provenance(key)
    if not (page and provenance and event.data_version):
        return False
    tags = {"dagster/data_version": event.data_version.value, **(event.tags or {})}
    step = context.get_step_execution_context()
    inputs = {
        dep: step.maybe_fetch_and_get_input_asset_version_info(dep)
        for dep in context.assets_def.dependency_keys
    }
    return (
        tags.items() <= (page.tags or {}).items()
        and set(event.metadata or ()) <= set(page.metadata)
        and provenance.code_version == context.assets_def.code_versions_by_key[key]
        and all(
            provenance.input_data_versions.get(dep) == now.data_version
            for dep, now in inputs.items()
            if now
        )
    )


def _as_observation(
    result: dg.MaterializeResult[Any], context: dg.AssetExecutionContext
) -> Iterator[Any]:
    """Any materialization sets off `eager()` assets, whatever its data version.

    Leaving out the output would skip the steps after it too, so that is announced by hand.
    """
    step = context.get_step_execution_context()
    output = StepOutputData(StepOutputHandle(step.step.key, "result"))
    yield dg.AssetObservation(context.asset_key, metadata=result.metadata, tags=result.tags)
    step.observe_output("result")
    yield dg.DagsterEvent.step_output_event(step, output)
    yield from result.check_results
