"""The checks' findings, as Dagster takes them."""

from collections.abc import Callable, Sequence

import dagster as dg

from modal_resources.planning.request import Trainable
from modal_resources.runs import FinishedRun, Runs
from speedrun_assets.checks import Check, Finding, matches_published


def check_spec(check: Callable[..., Finding], asset: str) -> dg.AssetCheckSpec:
    """Missing a published figure is a result. Any other failure stops what is downstream."""
    blocking = check is not matches_published
    return dg.AssetCheckSpec(
        check.__name__, asset=asset, description=check.__doc__, blocking=blocking
    )


def check_result(check: Callable[..., Finding], findings: Sequence[Finding]) -> dg.AssetCheckResult:
    """The worst of a series' findings."""
    worst = min(findings, key=lambda finding: (False, None, True).index(finding.passed))
    applies = worst.passed is not None
    return dg.AssetCheckResult(
        check_name=check.__name__,
        passed=bool(worst.passed),
        severity=dg.AssetCheckSeverity.ERROR if applies else dg.AssetCheckSeverity.WARN,
        description=worst.description if applies else f"Does not apply: {worst.description}",
        metadata={"applies": applies},
    )


def run_checks(
    checks: Sequence[Check], series: Sequence[FinishedRun], of: Trainable | None, runs: Runs
) -> list[dg.AssetCheckResult]:
    return [check_result(check, [check(run, of, runs) for run in series]) for check in checks]


def passes(results: Sequence[dg.AssetCheckResult]) -> dict[str | None, bool | None]:
    """For a JSON line. None stands for a check that does not apply."""
    return {r.check_name: r.passed if r.metadata["applies"].value else None for r in results}
