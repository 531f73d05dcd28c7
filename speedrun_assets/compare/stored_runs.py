"""A side from the runs that a store holds."""

import functools
import io
import json
import math
import shlex
import tempfile
import zipfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from modal_resources.identity import RunKey, pool
from modal_resources.planning.request import code_version_of
from modal_resources.runs import FinishedRun, Run, Runs
from speedrun_assets.catalog import Catalog
from speedrun_assets.catalog.toml import Comparison
from speedrun_assets.compare.log_files import without_other_files
from speedrun_assets.compare.sides import VAL_LOSS, Outcome, Reading, Side
from speedrun_assets.reports import captions
from speedrun_assets.selection import SERIES_SEEDS
from training_code.errors import SpeedrunError
from training_code.logs import reading, writing
from training_code.logs.writing import Setup
from training_code.recipes.script import Script
from training_code.runs import layout
from training_code.runs.fingerprint import numerical_files
from training_code.runs.jobs import Job, ScriptJob, TrainJob
from training_code.runs.results import TrainResult


@dataclass(frozen=True)
class StoredSides:
    runs: Runs
    catalog: Catalog
    metric: str = VAL_LOSS

    def of(self, asset: str, found: Sequence[Run]) -> Side:
        """From exactly these runs."""
        outcomes, caveats, finished = [], [], []
        for run in found:
            ending = None if run.result or run.problem else self.runs.ending(run.id)
            if run.job and isinstance(run.result, TrainResult):
                finished.append(FinishedRun(run.id, run.job, run.result))
                outcomes.append(self._outcome(finished[-1]))
                if changes := "; ".join(run.result.resume_changes):
                    caveats.append(f"{run.id.name} was resumed with changes: {changes}.")
            elif ending and ending.diverged:
                lost = Reading(math.nan, None)._asdict()
                outcomes.append(Outcome(name=run.id.name, steps=0, setup=Setup(), **lost))
            else:
                why = run.problem or (ending.message if ending else "It has not finished.")
                caveats.append(f"{run.id.name} has no result, so it is not counted. {why}")
        if not all(self._is_as_declared(run.job) for run in finished):
            caveats.append("its code or packages have changed since these runs.")
        first_take = min((run.id.take for run in finished), default=1)
        if later := [r.id.name for r in finished if r.job.part_of and r.id.take > first_take]:
            caveats.append(
                f"{', '.join(later)} ran again in a later job, on Modal on another machine."
            )
        return Side(
            name=asset,
            outcomes=tuple(outcomes),
            caveats=tuple(caveats),
            logs={run.id.name: functools.partial(self._to_hand_in, run) for run in finished},
            facts=self._facts(finished[0].job) if finished else {},
        )

    def like(self, model: FinishedRun) -> Side:
        """From every take and seed of the experiment that `model` ran. None is picked."""

        def is_a_sibling(run: Run) -> bool:
            if run.job and isinstance(run.result, TrainResult):
                return pool(run.job, run.result) == pool(model.job, model.result)
            return not run.job or RunKey.of(run.job).experiment == model.key.experiment

        every = self.runs.all(model.id.asset)
        siblings = sorted(filter(is_a_sibling, every), key=lambda r: r.job.seed if r.job else 0)
        side = self.of(self._caption(model.job), siblings)
        if len(siblings) == len(every):
            return side
        caveat = (
            f"Not counted: {len(every) - len(siblings)} with other settings, code, build, "
            f"compilation or hardware than {model.id.name}. To compare those, name one of them as "
            "ASSET/FINGERPRINT."
        )
        return replace(side, caveats=(*side.caveats, caveat))

    def latest_series(self, comparison: Comparison, scale: str) -> tuple[Side, Side]:
        """At `scale`, if it has one there. Each seed's last take counts."""
        assets = comparison.baseline, comparison.candidate
        series: dict[int, dict[int, Run]] = defaultdict(dict)
        for run in (run for asset in set(assets) for run in self.runs.all(asset)):
            job = run.job
            # 0.1.0 recorded no part_of, and no owner either.
            ours = job and (job.part_of == comparison.name or not (job.part_of or job.owner))
            if job and ours and job.seed >= SERIES_SEEDS and run.id.asset == assets[job.seed % 2]:
                series[job.seed // SERIES_SEEDS][job.seed] = run

        def recency(runs: dict[int, Run]) -> tuple[bool, float]:
            at_scale = any(run.job and run.job.scale == scale for run in runs.values())
            return at_scale, max(r.result.finished_at if r.result else 0 for r in runs.values())

        whole = [runs for runs in series.values() if len(runs) % 2 == 0 and len(runs) >= 4]
        if not whole:
            raise SpeedrunError(
                f"{comparison.name} has not run here. Start it with `speedrun run "
                f"{comparison.name}`, or name the --target that it ran on."
            )
        latest = [run for _, run in sorted(max(whole, key=recency).items())]
        old, new = (
            self.of(self._caption(runs[0].job), runs) for runs in (latest[0::2], latest[1::2])
        )
        if len(old.outcomes + new.outcomes) < len(latest) and not (old.diverged or new.diverged):
            raise SpeedrunError(
                f"{comparison.name} is unfinished, and part of a series proves nothing. "
                f"Continue it with `speedrun run {comparison.name}`."
            )
        return old, new

    def _caption(self, job: Job | None) -> str:
        assert job
        asset = job.run.asset
        return captions.caption(asset, captions.overrides(job, self.catalog.trainables.get(asset)))

    def _outcome(self, run: FinishedRun) -> Outcome:
        result, graphs = run.result, run.result.choices.get("graphs")
        setup = Setup.of(
            run.job,
            device=result.device,
            ranks=result.ranks,
            torch_version=result.torch_version,
            build=result.build,
            compiled=graphs != "uncompiled" if graphs else None,
        )
        # It may have been declared since the run, which is no reason to pay for that again.
        if (script := self.catalog.scripts.get(run.id.asset)) and script.val_tokens:
            alike = isinstance(run.job, ScriptJob) and run.job.files == script.files
            setup = replace(setup, val_tokens=script.val_tokens + 1) if alike else setup
        log = reading.Log()
        if self.metric != VAL_LOSS or isinstance(run.job, ScriptJob):
            log = [log, *reading.parse(self._read(run, layout.LOG))][-1]
        if self.metric != VAL_LOSS:
            found = Outcome.of_log(run.id.name, log, self.metric)
            return replace(found, setup=setup, stalls=result.stalls)
        return Outcome(
            name=run.id.name,
            steps=result.final.step,
            val_loss=result.final.val_loss,
            train_time_s=result.final.train_time_s,
            setup=setup,
            curve={p.step: Reading(p.val_loss, p.train_time_s) for p in result.curve},
            stalls=result.stalls,
            in_track_3s_style=log.in_track_3s_style,
        )

    def _is_as_declared(self, job: Job) -> bool:
        """Apart from what `--set` may have changed."""
        trainable = self.catalog.trainables.get(job.run.asset)
        if isinstance(job, ScriptJob) and isinstance(trainable, Script):
            return job.code_version == code_version_of(
                replace(trainable, env=job.env, args=job.args)
            )
        return "code" not in captions.overrides(job, trainable)

    def _facts(self, job: Job) -> dict[str, str]:
        if not isinstance(job, ScriptJob):
            return {}
        script = self.catalog.scripts.get(job.run.asset)
        declared = self._is_as_declared(job)
        return {
            "Arguments": shlex.join([job.script, *job.args]),
            "Environment": shlex.join(f"{name}={value}" for name, value in job.env.items()),
            "Packages": shlex.join(script.packages) if script and declared else "",
        }

    def _to_hand_in(self, run: FinishedRun) -> bytes:
        """The log that a script wrote itself, or else ours, under the code that decides it."""
        if isinstance(run.job, ScriptJob):
            own = self._own_log(run)
            return own or without_other_files(self._read(run, layout.LOG), run.job.contents)
        assert isinstance(run.job, TrainJob)
        recipe = run.job.recipe
        files = {"The recipe": json.dumps(recipe.values, indent=2).encode()}
        if code := recipe.own_code:
            files[f"{layout.CODE}/{code.name.removesuffix('.py')}.py"] = code.text.encode()
        files |= self._numerical_code(run, recipe.kind)
        return writing.listing(files).encode() + self._read(run, layout.LOG)

    def _own_log(self, run: FinishedRun) -> bytes | None:
        entries = self.runs.store.entries(run.id.path / layout.OWN_LOGS, recursive=True)
        for entry in sorted(entries, key=lambda entry: entry.path):
            if not entry.is_dir and entry.path.suffix in (".txt", ".log"):
                content = self.runs.store.read(entry.path)
                logs = reading.parse(content, entry.path)
                losses = [n.val_loss for n in logs[0].validations] if len(logs) == 1 else []
                if losses and losses[-1] == run.result.final.val_loss:
                    return content
        return None

    def _numerical_code(self, run: FinishedRun, family: str) -> dict[str, bytes]:
        with tempfile.TemporaryDirectory() as folder:
            try:
                zipfile.ZipFile(io.BytesIO(self._read(run, layout.SOURCE))).extractall(folder)
            except zipfile.BadZipFile as error:
                raise self._damaged(run, error) from None
            package = Path(folder, "training_code")
            if (package / family / "trainer.py").exists():
                paths = [package / name for name in numerical_files(family, package)]
            else:  # 0.1.0 laid its code out otherwise
                paths = sorted(path for path in package.rglob("*") if path.is_file())
            return {str(path.relative_to(folder)): path.read_bytes() for path in paths}

    def _read(self, run: FinishedRun, name: str) -> bytes:
        try:
            return self.runs.store.read(run.id.path / name)
        except FileNotFoundError as error:
            raise self._damaged(run, error) from None

    def _damaged(self, run: FinishedRun, error: Exception) -> SpeedrunError:
        return SpeedrunError(
            f"The log or the source of {run.id} is missing or damaged ({error}). "
            f"Restore {self.runs.store.locate(run.id.path)}."
        )
