"""Tyler Romero's six steps, each its parent with a few fields changed.

Settings and results are those of the logs in tyler-romero/nanogpt-speedrun f0b1465.
"""

from collections.abc import Iterator
from dataclasses import replace

from training_code.recipes.experiment import Experiment, Published, Technique
from training_code.recipes.ladder import LadderRecipe
from training_code.recipes.sprint import SPRINTS

BASELINE = LadderRecipe(
    layers=12,
    heads=12,
    width=768,
    positions="learned",
    activation="gelu",
    embed_init="normal",
    norm_eps=1e-6,
    steps=24_576,
    seq_len=1024,
    rows_per_step=256,
    train_shards=12,
    val_tokens=10_485_760,
    val_every=128,
    adam_lr=0.0015,
    weight_decay=0.1,
    grad_factor=4.0,  # the published run adds up four micro-batches without dividing
    clip_norm=1.0,
    warmup_share=256 / 24_576,
    warmdown_share=1.0,
    final_lr_share=1 / 11,
)

_STEPS: dict[str, tuple[Technique, ...]] = {
    "Baseline: GPT-2 with learned positions and GELU, trained by AdamW.": (),
    "Architecture: RoPE, squared ReLU, twice the batch and a trapezoid schedule.": (
        Technique(
            "RoPE turns queries and keys by their position, so attention knows the distance "
            "between two tokens from the first update. A table of positions has to learn it.",
            positions="rope",
        ),
        Technique(
            "Squared ReLU is cheaper than GELU, and lets a few features fire strongly.",
            activation="relu2",
        ),
        Technique(
            "The embedding starts as a linear layer does, and the norm takes PyTorch's own ε. "
            "Neither is meant to gain anything.",
            embed_init="uniform",
            norm_eps=2**-23,
        ),
        Technique(
            "Twice the batch gives a steadier gradient, which bears a higher learning rate and "
            "needs no clipping. Its eight micro-batches are added up, as four were before.",
            rows_per_step=512,
            grad_factor=8.0,
            adam_lr=0.0018,
            clip_norm=None,
        ),
        Technique(
            "The learning rate stays at its peak, where the model learns fastest, and only then "
            "falls to zero, which settles the noise of the last updates.",
            steps=9664,
            warmup_share=256 / 9664,
            warmdown_share=2048 / 9664,
            final_lr_share=0.0,
        ),
    ),
    "Muon: the layers' matrices follow their orthogonalized momentum.": (
        Technique(
            "A few directions dominate a matrix's gradient. Muon gives every direction an equal "
            "step, so the rare ones are learned too. That step's size is fixed, so it needs no "
            "warm-up.",
            muon_lr=0.00036,
            warmup_share=0.0,
        ),
        Technique(
            "AdamW keeps only the embedding, which bears a higher learning rate and needs no "
            "decay. The gradient is now the plain mean.",
            adam_lr=0.0036,
            weight_decay=0.0,
            grad_factor=1.0,
        ),
        Technique(
            "The gain is spent on fewer updates, of which a quarter warm down.",
            steps=5800,
            warmdown_share=1450 / 5800,
        ),
    ),
    "Data loading: an update's tokens are read in eight parts.": (
        Technique(
            "The published run reads an update's tokens as it needs them, and trains on its "
            "first read twice. The model learns the same from a token. Its gain was in speed.",
            reads_per_step=8,
            repeat_first_read=True,
        ),
        Technique(
            "More updates take it closer to 3.28, with a warm-down of the same length.",
            steps=6312,
            warmdown_share=1450 / 6312,
        ),
    ),
    "Soft cap: logits are squashed into ±30, and the learning rates are retuned.": (
        Technique(
            "A tanh bounds the logits, so the model cannot grow overconfident, and bears higher "
            "learning rates.",
            logit_cap=30.0,
            adam_lr=0.00398,
            muon_lr=0.000377,
        ),
        Technique("No read is repeated any more.", repeat_first_read=False),
        Technique(
            "The gain is spent on fewer updates, with a warm-down of the same length.",
            steps=6120,
            warmdown_share=1450 / 6120,
        ),
    ),
    "Long sequences: attention stays within a document and a sliding window.": (
        Technique(
            "Short sequences cut documents apart, and the tokens after each cut have no context. "
            "In a long one nearly every token sees a full window, and never another document. "
            "An update has as many tokens as before.",
            seq_len=32_768,
            rows_per_step=16,
            window=1024,
        ),
        Technique(
            "Validation sees the longer context too, so far fewer updates reach 3.28.",
            steps=3584,
            warmdown_share=938 / 3584,
        ),
    ),
}

# fmt: off
_PUBLISHED: tuple[tuple[float, dict[int, float]], ...] = (  # seconds, validation loss by update
    (29_267, {0: 10.9867, 128: 6.3173, 512: 4.7478, 1024: 4.1424,
              2048: 3.8446, 8192: 3.4933, 16_384: 3.3767, 24_576: 3.2780}),
    (27_025, {0: 11.0006, 128: 6.0570, 512: 4.3195, 1024: 3.9045,
              2048: 3.6728, 4096: 3.5211, 7680: 3.4469, 9664: 3.2826}),
    (16_303, {0: 11.0119, 128: 5.2224, 512: 4.0164, 1024: 3.7341,
              2048: 3.5482, 4096: 3.4200, 5120: 3.3355, 5800: 3.2844}),
    (15_326, {0: 11.0164, 128: 5.2309, 512: 4.0178, 1024: 3.7381,
              2048: 3.5511, 4096: 3.4244, 5120: 3.3784, 6312: 3.2801}),
    (14_675, {0: 10.9662, 128: 5.2091, 512: 4.0116, 1024: 3.7283,
              2048: 3.5411, 4096: 3.4151, 5120: 3.3547, 6120: 3.2745}),
    (9186, {0: 10.9954, 128: 5.1071, 512: 3.9302, 1024: 3.6534,
            2048: 3.4687, 2560: 3.4206, 3072: 3.3386, 3584: 3.2714}),
)
# fmt: on


def _climb() -> Iterator[tuple[LadderRecipe, Experiment]]:
    recipe, parent = BASELINE, None
    for number, (description, techniques) in enumerate(_STEPS.items(), 1):
        for technique in techniques:
            recipe = replace(recipe, **technique.fields)
        name, (seconds, curve) = f"tyler_step_{number}", _PUBLISHED[number - 1]
        parent = Experiment(
            name=name,
            description=description,
            group="ladder",
            recipe=recipe,
            parent=parent,
            techniques=techniques,
            published=Published(
                credit="Tyler Romero",
                gpu="RTX 4090",
                gpus=2,
                train_time_s=seconds,
                curve=tuple(curve.items()),
                same_validation=number > 1,  # the baseline used a sample of 655,360 tokens
            ),
            sprint=SPRINTS[name],
        )
        yield recipe, parent


_CLIMBED = tuple(_climb())
LADDER = tuple(experiment for _, experiment in _CLIMBED)
_, ARCHITECTURE, MUON, DATA_LOADING, SOFT_CAP, LONG_SEQUENCES = (recipe for recipe, _ in _CLIMBED)
