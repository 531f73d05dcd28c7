import pytest

from speedrun_assets.catalog import Catalog
from speedrun_assets.names import expand
from training_code.errors import SpeedrunError

LADDER = [f"tyler_step_{step}" for step in range(1, 7)]


@pytest.fixture(scope="module")
def catalog(tmp_path_factory):
    folder = tmp_path_factory.mktemp("names")
    sweep = "[recipes.warm]\nparent = 'tyler_step_3'\nsweep.warmup = [1, 2]"
    (folder / "speedrun.toml").write_text(sweep)
    return Catalog.load(folder)


@pytest.mark.parametrize(
    ("terms", "assets"),
    [
        (["warm", "warm_warmup_1"], ["warm_warmup_1", "warm_warmup_2"]),
        (["tyler_step_2,tyler_step_1"], ["tyler_step_2", "tyler_step_1"]),
        (["ladder"], ["fineweb_shards", *LADDER]),
        (["data"], ["fineweb_shards", "sentence_pairs"]),
        (["+tyler_step_3"], ["fineweb_shards", "tyler_step_3"]),
        (["ddp_basic+"], ["ddp_basic", "ddp_basic_traces"]),
        (["group:ladder and not key:tyler_step_1"], LADDER[1:]),
    ],
)
def test_a_selection(catalog, terms, assets, recwarn):
    assert expand(catalog, terms) == assets
    assert not recwarn.list


@pytest.mark.parametrize(
    ("term", "near"),
    [("tyler_step3", "tyler_step_3"), ("+tyler_stp_3", "tyler_step_3"), ("wram", "warm")],
)
def test_an_unknown_name_gets_a_few_near_ones(catalog, term, near):
    with pytest.raises(SpeedrunError, match=f"Did you mean '{near}'") as refusal:
        expand(catalog, [term])
    assert len(str(refusal.value)) < 250


@pytest.mark.parametrize("term", ["group:nothing", "key:", "((", "+ladder"])
def test_a_selection_of_nothing_is_refused(catalog, term):
    with pytest.raises(SpeedrunError, match=r"Unknown asset|need an asset"):
        expand(catalog, [term])
