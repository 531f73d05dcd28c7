"""Users' programs depend on these names. Add to them freely, but never take one away."""

import dataclasses

import pytest
import typer.main

from modal_resources.settings import Settings
from speedrun_assets.catalog import Catalog
from speedrun_assets.cli import app
from speedrun_assets.graph import build_definitions
from tests.support.cli import invoke
from tests.support.homes import finished
from training_code.recipes import EXPERIMENTS

LANGUAGE_MODELS = [*(f"tyler_step_{n}" for n in range(1, 7)), "modded_nanogpt"]
RUN_FLAGS = """--target --scale --data --pairs --shard-tokens --set --seed --runs --notes --gpu
    --procs --nodes --launcher --ray-dashboard --dockerfile --max-cost --prices --timeout
    --checkpoint-every --resume --force --profiler --hellaswag --hellaswag-rows --json
    --text-column --encoding --monthly-budget"""
FLAGS = {
    "run": RUN_FLAGS,
    "plan": RUN_FLAGS,
    "race": RUN_FLAGS,
    "data": "--data --text-column --encoding --num-chunks --shard-tokens --scale --target --json",
    "get": "--to --target --json",
    "ls": "--target --json",
    "attach": "--target",
    "cancel": "--target --json",
    "prune": "--interrupted --yes --dry-run --target --json",
    "compare": "--target --json",
    "sample": "--prompt --seed --temperature --top-k --target --json",
    "doctor": "--gpu --json",
    "ui": "--port",
    "traces ls": "--target --json",
    "traces get": "--all --target",
    "traces show": "--target --json",
    "traces open": "--target",
}
CONFIG = """target scale data pairs home overrides seed runs notes shard_tokens num_chunks gpu procs
    nodes launcher ray_dashboard dockerfile max_cost_usd prices timeout_s max_cloud_jobs
    checkpoint_every resume force profiler hellaswag hellaswag_rows text_column encoding
    monthly_budget_usd"""
KEYS = {
    "run tyler_step_3": """asset fingerprint take run_dir checkpoint reused resumed_from_step steps
        tokens epochs initial_val_loss val_loss train_time_s tokens_per_s mfu peak_memory_mib
        estimated_cost_usd target_step target_time_s record_eligible scale data seed hardware notes
        weights_sha256 target_loss val_bpb changes checks""",
    "plan tyler_step_3": """asset action steps tokens train_shards epochs grad_accum
        estimated_cost_usd fingerprint from_step peak_memory_gib estimated_time_s estimate_basis
        val_tokens val_tokens_asked month_left_usd""",
    "get tyler_step_3": "asset fingerprint val_loss target dir",
    "ls": "asset fingerprint run_dir status val_loss",
    "prune --dry-run": "path bytes reason",
    "data --data words.txt": "dir tokens shards",
    "compare tyler_step_3 tyler_step_3": "verdict p_faster baseline candidate",
}
FIELDS = {
    "tyler_step_3": """val_every stop_at_target compile precision layers heads width vocab
        eot_token positions activation embed_init norm_eps logit_cap window steps
        seq_len rows_per_step micro_batch reads_per_step repeat_first_read
        train_shards val_tokens adam_lr weight_decay muon_lr grad_factor clip_norm
        warmup warmdown warmup_share warmdown_share final_lr_share""",
    "modded_nanogpt": """val_every stop_at_target compile precision heads head_dim vocab bos
        bigram_rows block steps extension_steps momentum_warmup momentum_cooldown
        adam_lr muon_lr fp8 micro_tokens max_doc split_docs train_shards
        single_pass val_micro_tokens val_tokens""",
    "ddp_basic": """val_every stop_at_target compile precision model steps rows_per_step
        seq_len learning_rate""",
}


def missing(promised, present):
    return set(promised.split()) - set(present)


def test_the_graph(home):
    defs = build_definitions(Catalog.load(home), Settings.from_env(home=str(home)))
    assets = {spec.key.to_user_string() for spec in defs.resolve_all_asset_specs()}
    assert assets >= {name + end for name in LANGUAGE_MODELS for end in ("", "_traces", "_eval")}
    assert not missing(
        "fineweb_shards sentence_pairs ddp_basic ddp_basic_traces leaderboard", assets
    )
    assert not missing("ladder record everything", (job.name for job in defs.jobs))
    assert not missing("nightly weekly", (schedule.name for schedule in defs.schedules))
    assert not missing(CONFIG, type(defs.resources["speedrun"]).model_fields)


@pytest.mark.parametrize("name", FLAGS)
def test_flags(name):
    command = typer.main.get_command(app)
    for word in name.split():
        command = command.commands[word]
    assert not missing(FLAGS[name], (flag for option in command.params for flag in option.opts))


@pytest.mark.parametrize("command", KEYS)
def test_json_keys(command, home, tmp_path):
    (tmp_path / "words.txt").write_text("A few words. " * 100)
    finished(home)
    assert not missing(KEYS[command], invoke(*command.split(), "--json", home=home).json)


@pytest.mark.parametrize("name", FIELDS)
def test_recipe_fields(name):
    fields = dataclasses.fields(EXPERIMENTS[name].recipe)
    assert not missing(FIELDS[name], (field.name for field in fields))
