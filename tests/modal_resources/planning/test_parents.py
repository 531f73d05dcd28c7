"""`init_from`: which run it names, and what it takes from it."""

import shutil
from unittest import mock

import pytest

from modal_resources.identity import RunKey
from modal_resources.planning.request import resolve
from speedrun_assets.catalog import Catalog
from tests.support.cli import invoke
from tests.support.homes import finished, open_runner, request_for
from tests.support.language_jobs import write_shards
from tests.support.modal_server import modal_cloud  # noqa: F401
from training_code.errors import SpeedrunError
from training_code.runs import layout
from training_code.runs.jobs import Origin


@pytest.fixture(autouse=True)
def own_shards(tmp_path, monkeypatch):
    monkeypatch.setenv("SPEEDRUN_DATA", str(write_shards(tmp_path)))


def tuned(home, start="tyler_step_3", asset="tyler_step_3", **changes):
    return request_for(home, asset, overrides={"init_from": start, **changes})


def catalog_of(home, text):
    (home.parent / "speedrun.toml").write_text(text)
    return Catalog.load(home.parent)


def test_it_takes_the_sizes_and_keeps_its_own_schedule(home):
    finished(home, overrides={"width": 48, "layers": 3, "steps": 4})
    recipe = tuned(home, asset="tyler_step_5").recipe
    assert (recipe.width, recipe.layers, recipe.logit_cap, recipe.steps) == (48, 3, 30, 8)
    assert recipe.broken_rules("smoke") == ["it starts from trained weights"]


def test_the_weights_decide_the_fingerprint_however_they_are_named(home, tmp_path):
    first = finished(home)
    copy = shutil.copytree(home / first.id.path, tmp_path / "a copy")
    names = ["tyler_step_3", str(first.id), str(copy), str(copy / layout.WEIGHTS)]
    (fingerprint,) = {tuned(home, name).key.fingerprint for name in names}

    finished(home, take=2, result={"weights_sha256": "f" * 64})
    assert first.id.fingerprint != fingerprint != tuned(home).key.fingerprint
    assert tuned(home, str(first.id)).key.fingerprint == fingerprint
    assert tuned(home, "none").key.fingerprint == first.id.fingerprint


def test_a_fine_tune_of_its_own_asset_is_reused_and_not_tuned_again(home):
    finished(home)
    done = finished(home, request=tuned(home), result={"weights_sha256": "f" * 64})
    (plan,) = open_runner(home).plan([tuned(home)])
    assert (plan.decision.action, plan.decision.run) == ("reuse", done.id)


def test_a_stored_job_has_the_fingerprint_of_its_request(home):
    parent, request = finished(home), tuned(home)
    origin = Origin(parent.id, "anywhere", parent.result.weights_sha256)
    job = request.job(parent.id, parent.job.data, open_runner(home).settings, None, origin)
    assert RunKey.of(job).work == request.key.work


@pytest.mark.parametrize(
    ("asked", "said"),
    [
        (
            {"width": 64, "layers": 3},
            "not fit layers=3 and width=64. Add --set layers=2 --set width=32",
        ),
        ({"asset": "track_3"}, "a ladder model, and track_3 trains a track3 model"),
        ({"asset": "ddp_basic"}, "for language models"),
        ({"start": "tyler_step_1"}, "speedrun run tyler_step_1"),
        ({"start": "tyler_step_3/" + "0" * 16}, "Unknown run for init_from"),
        ({"start": "./nowhere"}, "names no finished run"),
    ],
)
def test_what_cannot_be_started_from_is_refused_by_name(home, asked, said):
    finished(home)
    with pytest.raises(SpeedrunError, match=said):
        tuned(home, **asked)


def test_altered_weights_are_refused_before_anything_starts(home):
    (home / finished(home).id.path / layout.WEIGHTS).write_text("other")
    runner = open_runner(home)
    with pytest.raises(SpeedrunError, match="missing or have been altered"):
        runner.carry_out(runner.plan([tuned(home)]), mock.Mock())


def test_a_parent_that_is_yet_to_train_is_priced_and_then_bound(home):
    experiments = catalog_of(
        home,
        "[recipes.base]\nparent = 'tyler_step_3'\nset.width = 48\n"
        "[recipes.book]\nparent = 'tyler_step_3'\ninit_from = 'base'",
    ).experiments
    runner = open_runner(home)
    (base,) = resolve(experiments["base"], runner.settings)
    series = resolve(experiments["book"], runner.settings, base)
    assert (experiments["book"].starts_from, series[0].recipe.width) == ("base", 48)
    with pytest.raises(SpeedrunError, match="starts from base, which has not finished"):
        runner.carry_out(runner.plan(series), mock.Mock())

    finished(home, request=base)
    assert (
        runner.plan(series)[0].request.key == resolve(experiments["book"], runner.settings)[0].key
    )


def test_a_recipes_own_data_is_found_beside_the_file_and_is_inherited(home):
    own = write_shards(home.parent / "book", train_shards=2)
    text = "[recipes.a]\nparent = 'track_3'\ndata = 'book/shards'\n[recipes.b]\nparent = 'a'"
    (request,) = resolve(catalog_of(home, text).experiments["b"], open_runner(home).settings)
    assert request.source.name == str(own)
    assert "b names its own data" in request.notes[0]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("init_from = 'a'", "round in a circle: a, a"),
        ("init_from = 'tyler_stp_3'", "Did you mean 'tyler_step_3'"),
        ("init_from = 3", "must be text"),
        ("encoding = 'cp1252'", "Add data"),
        ("set." + "x." * 3000 + "y = 1", "nests too deeply"),
        ("set.x = " + "[" * 100 + "]" * 100, "nests too deeply"),
    ],
    ids=range(6),
)
def test_a_table_that_cannot_work_is_refused(home, line, said):
    with pytest.raises(SpeedrunError, match=said):
        catalog_of(home, f"[recipes.a]\nparent = 'tyler_step_3'\n{line}")


@pytest.mark.soak
def test_weights_travel_to_modal_and_back(home, modal_cloud):  # noqa: F811
    def run(asset, *flags):
        return invoke("run", asset, "--json", *flags, home=home).json

    (home.parent / "speedrun.toml").write_text(
        "[recipes.there]\nparent = 'tyler_step_3'\ninit_from = 'tyler_step_3'\n"
        "[recipes.back]\nparent = 'tyler_step_3'\ninit_from = 'there'"
    )
    here = run("tyler_step_3", "--set", "width=8")
    there = run("there", "--target", "modal", "--gpu", "L4")
    back = run("back")
    for parent, child in ((here, there), (there, back)):
        assert child["started_from"] == f"{parent['asset']}/{parent['fingerprint']}"
        assert child["initial_val_loss"] == pytest.approx(parent["val_loss"], abs=1e-5)
