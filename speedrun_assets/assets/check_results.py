"""The checks' findings, as Dagster takes them."""

from collections.abc import Callable, Mapping, Sequence
from inspect import getdoc

import dagster as dg

from modal_resources.planning.request import Trainable
from modal_resources.runs import FinishedRun, Runs
from speedrun_assets.checks import ADVISORY, Check, Finding


def check_spec(check: Callable[..., Finding], asset: dg.AssetKey) -> dg.AssetCheckSpec:
    return dg.AssetCheckSpec(
        check.__name__, asset=asset, description=getdoc(check), blocking=check not in ADVISORY
    )


def check_results(
    found: Mapping[Callable[..., Finding], Sequence[Finding]],
) -> list[dg.AssetCheckResult]:
    """The worst of each check's findings. One that applies to no run is not evaluated."""
    results = []
    for check, findings in found.items():
        if applying := [finding for finding in findings if finding.passed is not None]:
            worst = min(applying, key=lambda finding: bool(finding.passed))
            results.append(
                dg.AssetCheckResult(
                    check_name=check.__name__,
                    passed=bool(worst.passed),
                    severity=dg.AssetCheckSeverity("WARN" if check in ADVISORY else "ERROR"),
                    description=worst.description,
                )
            )
    return results


def run_checks(
    checks: Sequence[Check], series: Sequence[FinishedRun], of: Trainable | None, runs: Runs
) -> list[dg.AssetCheckResult]:
    return check_results({check: [check(run, of, runs) for run in series] for check in checks})


def passes(checks: Sequence[Check], results: Sequence[dg.AssetCheckResult]) -> dict[str, object]:
    """For a JSON line. None stands for a check that does not apply."""
    evaluated = {result.check_name: result.passed for result in results}
    return {check.__name__: evaluated.get(check.__name__) for check in checks}
