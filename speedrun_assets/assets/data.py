"""`fineweb_shards` and `sentence_pairs`."""

from collections.abc import Iterator
from typing import Any

import dagster as dg

from modal_resources.planning.request import name_data
from speedrun_assets import checks
from speedrun_assets.assets.check_results import check_results
from speedrun_assets.assets.declaration import Asset
from speedrun_assets.assets.session import AssetSession, typed
from speedrun_assets.catalog import PAIRS, SHARDS, upstream_of
from speedrun_assets.reports.markup import nearby
from speedrun_assets.selection import Selection
from speedrun_assets.shown import figures_of, latest
from training_code.data import sources
from training_code.data.hub import pins
from training_code.data.spec import Need, Source
from training_code.runs import layout

_DESCRIPTIONS = {
    SHARDS: "GPT-2 tokens in llm.c's shard format: FineWeb, the speeches or your own corpus.",
    PAIRS: "Labelled sentence pairs: GLUE MRPC, your own file, or generated pairs.",
}
_UNITS = {SHARDS: ("shards", "tokens"), PAIRS: ("files", "rows")}


def data_asset(name: str) -> Asset:
    def materialize(session: AssetSession) -> Iterator[Any]:
        runner, root = session.runner, session.runner.settings.data_path
        source = name_data(runner.settings, pairs=name == PAIRS)
        prepared = []
        for need in _needs(source, session.selection):
            read = sources.narrowed(source, need, root, session.progress)
            prepared.append((runner.backend.prepare(read, need, session.progress), _version(read)))
        data, version = max(prepared, key=lambda each: sum(file.tokens for file in each[0].train))
        for note in data.notes:
            session.say(note)
        for news in pins.news(source, root):
            session.say(news, warning=True)

        files, unit = _UNITS[name]
        every = (data.val, *data.train)
        rows: list[Any] = [{"name": f.name, unit: f.tokens, "sha256": f.sha256} for f in every]
        figures: dict[str, Any] = {
            "asset": name,
            "data": data.name,
            "data_version": version,
            "dir": runner.store.locate(layout.DATA / data.folder),
            unit: sum(file.tokens for file in every),
            files: rows,
            "notes": list(data.notes),
        }
        if contents := data.contents:
            figures |= {
                "text_fields": list(contents.fields),
                "documents": contents.documents,
                "val_documents": contents.val_documents,
                "val_files": list(contents.val_files),
            }
        if name in session.selection.names:
            text = f"{figures[unit]:,} {unit} in {len(rows)} {files}, in {nearby(figures['dir'])}"
            session.display.result(figures, f"{text}\n{contents}" if contents else text)
        finding = checks.files_intact(data, runner.runs)
        yield dg.MaterializeResult(
            metadata=typed(figures) | {files: dg.MetadataValue.table([*map(dg.TableRecord, rows)])},
            data_version=dg.DataVersion(version),
            check_results=check_results({checks.files_intact: [finding]}),
        )

    return Asset(
        name=name,
        work=materialize,
        description=_DESCRIPTIONS[name],
        group="data",
        kinds={"huggingface"},
        checks=[checks.files_intact],
    )


def unselected(session: AssetSession) -> set[str]:
    """The data that jobs are about to read, unless Dagster has that version already."""
    selection, missing = session.selection, set()
    for name, (request, *_) in selection.requests.items():
        launches = any(plan.decision.launches for plan in selection.plans[name])
        if not launches or name in {*selection.refusals, *session.runner.settings.per_asset}:
            continue
        for upstream in {SHARDS, PAIRS}.intersection(upstream_of(request.trainable)):
            page = figures_of(latest(session.context.instance, session.space.key(upstream)))
            if page.get("data_version") != _version(request.source):
                missing.add(upstream)
    return missing.difference(selection.names)


def _version(source: Source) -> str:
    """The same text in another vocabulary makes no run stale."""
    return (source.original or source).version


def _needs(source: Source, selection: Selection) -> list[Need]:
    """What the runs selected beside it will read. Alone, a corpus is prepared whole."""
    settings = selection.runner.settings
    requests = (
        r for series in selection.requests.values() for r in series if upstream_of(r.trainable)
    )
    needs = [request.work.need() for request in requests if request.source.name == source.name]
    if settings.num_chunks:
        needs.append(Need(train_shards=settings.num_chunks))
    if not needs and (source.type == "hub-shards" or source.hub_files):
        usual = selection.catalog.experiments["tyler_step_3"]
        needs.append(usual.resolve(settings.chosen_scale).need())
    return list(dict.fromkeys(needs)) or [Need()]
