import json
import random
from dataclasses import replace

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from tests.support.homes import interrupted
from training_code.data.text.tokenizer import gpt2
from training_code.engine.checkpoints import write_weights
from training_code.evaluation.language_model import _build
from training_code.export import files_of

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.soak

OWN = "SpeedrunForCausalLM"
SMALL = {"vocab": 300, "eot_token": 299}
CASES = [
    ("tyler_step_1", "sprint", {}, "GPT2LMHeadModel"),
    ("tyler_step_1", "smoke", {"activation": "relu2", "heads": 1}, "GPT2LMHeadModel"),
    ("tyler_step_1", "smoke", SMALL | {"logit_cap": 3.0}, OWN),
    ("tyler_step_2", "smoke", SMALL | {"activation": "gelu"}, "ArceeForCausalLM"),
    ("tyler_step_3", "sprint", {}, "ArceeForCausalLM"),
    ("tyler_step_4", "smoke", {}, "ArceeForCausalLM"),
    ("tyler_step_5", "sprint", {"logit_cap": 3.0}, "VaultGemmaForCausalLM"),
    ("tyler_step_6", "sprint", {"window": 5}, OWN),
    ("tyler_step_6", "smoke", SMALL | {"seq_len": 2304, "val_tokens": 2304, "window": 70}, OWN),
    ("track_3", "sprint", {}, OWN),
]
EVERY_SCALE = [
    pytest.param(asset, scale, {}, architecture, marks=pytest.mark.exhaustive)
    for asset, architecture in {c[0]: c[3] for c in reversed(CASES)}.items()
    for scale in ("smoke", "tiny", "sprint", "full")
]


@pytest.fixture(autouse=True)
def modules_stay_here(tmp_path_factory, monkeypatch):
    folder = str(tmp_path_factory.getbasetemp() / "modules")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", folder)


def exported(folder, asset, scale, changes):
    """Our model, with no weight left at zero or one. Its export is written to `folder`."""
    if asset == "track_3":  # at full scale, a single pass would need 1.7B tokens
        changes = changes | {"single_pass": False}
    job = interrupted(folder / "home", asset, scale=scale, overrides=changes, data="builtin")
    torch.manual_seed(0)
    ours = replace(_build(job.recipe), vocab=job.data.vocab)
    with torch.no_grad():
        for weight in ours.network.parameters():
            weight += torch.randn_like(weight) / weight.size(-1) ** 0.5
        saved = ours.network.state_dict()
        if asset == "track_3":  # as a GPU trains it
            saved["embed"] = saved["embed"].bfloat16()
            ours.network.load_state_dict(saved)
    write_weights(folder / "ours", saved)
    for name, content in files_of(job, folder / "ours").items():
        (folder / name).write_bytes(content)
    return ours


def load(folder, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **options)
    model, problems = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not any(problems.values())
    return tokenizer, model


@pytest.mark.parametrize(("asset", "scale", "changes", "architecture"), CASES + EVERY_SCALE)
def test_logits_and_greedy_text_are_ours(tmp_path, asset, scale, changes, architecture):
    ours = exported(tmp_path, asset, scale, changes)
    tokenizer, model = load(tmp_path, trust_remote_code=architecture == OWN)
    assert type(model).__name__ == architecture

    eot = ours.tokenizer.eot_token
    ids = [id for name, id in model.config.to_dict().items() if name.endswith("_token_id")]
    assert max(filter(None, ids)) <= eot  # or transformers warns at every load
    tokens = torch.randint(eot, (1, min(ours.context, 2304)))
    tokens[:, [0, 9]] = eot
    with torch.no_grad():
        assert (model(tokens).logits - ours.logits(tokens)).abs().max() < 1e-4

    prompts = ["", "We are"]
    batch = tokenizer(prompts, return_tensors="pt", padding=True)
    texts = tokenizer.batch_decode(model.generate(**batch, max_new_tokens=9), True)
    assert texts == [ours.generate(prompt, temperature=0, max_tokens=9) for prompt in prompts]


def test_gpt2s_idle_channels_are_zero(tmp_path):
    """Equal terms in their place moved a trained model's logits by 1e-4, and no random one's."""
    width = exported(tmp_path, "tyler_step_1", "sprint", {}).network.embed.size(1)
    idle = load(tmp_path)[1].lm_head.weight[:, width + 1 :]
    assert idle.numel() and not idle.any()


def test_the_cache_remembers_documents_and_the_model_can_be_trained(tmp_path):
    ours = exported(tmp_path, "tyler_step_6", "smoke", SMALL)
    _, model = load(tmp_path, trust_remote_code=True)
    tokens = torch.randint(299, (2, 30))
    tokens[0, 17] = tokens[1, 22] = 299
    first = model(tokens[:, :20], use_cache=True)
    logits = torch.cat((first.logits, model(tokens[:, 20:], cache=first.cache).logits), dim=1)
    assert (logits - ours.logits(tokens)).abs().max() < 1e-4

    loss = model(tokens, labels=tokens).loss
    assert loss.item() == pytest.approx(
        torch.nn.functional.cross_entropy(logits[:, :-1].mT, tokens[:, 1:]).item()
    )
    loss.backward()
    assert all(weight.grad.any() for weight in model.parameters())


def test_generation_spells_no_padding(tmp_path):
    exported(tmp_path, "tyler_step_3", "smoke", {})
    generation = json.loads((tmp_path / "generation_config.json").read_text())
    assert generation["suppress_tokens"] == list(range(50257, 50304))


@pytest.fixture(scope="module", params=[257, 2048, 50304])
def tokenizers(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    ours = exported(folder, "tyler_step_3", "smoke", {"vocab": request.param})
    return ours.tokenizer, transformers.AutoTokenizer.from_pretrained(folder)


AWKWARD = [
    *(" ", "  ", "\t", "\n", "\r\n", "\xa0", "\u2028", "\u3000", "\x85", "\x1c", "\ufeff", "\0"),
    *(
        "'s",
        "'LL",
        "n't",
        "’s",
        " .",
        " ,",
        "1234567",
        "²½",
        "e\u0301",
        "İß",
        "日本語",
        "שלום",
        "हिन्दी",
    ),
    *(
        "👩‍👩‍👧",
        "Ġthe",
        "#version: 0.2",
        "<|endoftext|>",
        "<|endoftext",
        "=" * 70,
        " the",
        "a" * 40,
    ),
]


@given(st.lists(st.sampled_from(AWKWARD) | st.text(max_size=5), max_size=30).map("".join))
@example("".join(random.Random(0).choices(AWKWARD, k=3000)))
def test_the_tokenizer_spells_any_text_as_ours_does(tokenizers, text):
    ours, theirs = tokenizers
    tokens = theirs.encode(text)
    assert tokens == [ours.eot_token, *ours.encode(text, allowed_special="all")]
    assert theirs.decode(tokens[1:]) == text
    assert theirs.encode(text, split_special_tokens=True)[1:] == ours.encode_ordinary(text)


def test_each_of_gpt2s_tokens_is_spelled_as_ours(tokenizers):
    ours, theirs = tokenizers
    words = "\n".join(gpt2().decode([token]) for token in range(0, 50256, 3))
    assert theirs.encode(words)[1:] == ours.encode_ordinary(words)
