"""modded-nanogpt's record and its track 3, with the figures that their authors published."""

from training_code.recipes.experiment import Experiment, Published, Technique
from training_code.recipes.modded import ModdedRecipe
from training_code.recipes.sprint import SPRINTS
from training_code.recipes.track3 import Track3Recipe

MODDED = Experiment(
    name="modded_nanogpt",
    description="Record 63 of the modded-nanogpt speedrun: 3.28 in 98 seconds on eight H100s.",
    group="modded_nanogpt",
    recipe=ModdedRecipe(),
    techniques=(
        Technique(
            "Tables are looked up, and cost no FLOPs: one of pairs of tokens, and five that feed "
            "attention's values."
        ),
        Technique(
            "Shortcuts bring the embedding to every layer, and layers start as the identity, so "
            "a deep model trains from the first update."
        ),
        Technique(
            "Norms on queries and keys, gates and a soft cap keep it stable at high learning "
            "rates, and NorMuon evens out Muon's step across neurons."
        ),
        Technique(
            "Batches and attention windows start small and grow, and early updates also predict "
            "the tokens after the next."
        ),
    ),
    sprint=SPRINTS["modded_nanogpt"],
    published=Published(
        credit="Keller Jordan and the contributors to KellerJordan/modded-nanogpt, record 63",
        gpu="H100",
        gpus=8,
        train_time_s=97.71,
        curve=(  # the mean of ten runs
            (0, 10.8311),
            (250, 4.5774),
            (500, 4.2366),
            (750, 3.8833),
            (1000, 3.5830),
            (1250, 3.4066),
            (1500, 3.3002),
            (1575, 3.2784),
        ),
    ),
)

TRACK_3 = Experiment(
    name="track_3",
    description="The optimizer track's baseline: 3.28 in 3,250 updates, with Muon and AdamW.",
    group="optimizer_track",
    recipe=Track3Recipe(),
    techniques=(
        Technique(
            "The model and its batches are fixed, and only the number of updates counts. An "
            "entry is a recipe whose code defines `optimizers`."
        ),
    ),
    sprint=SPRINTS["track_3"],
    published=Published(
        credit="Keller Jordan and @konstmish, result 36 of modded-nanogpt's track 3",
        gpu="H100",
        gpus=8,
        train_time_s=503.5,
        curve=(  # the mean of ten runs
            (0, 10.8258),
            (125, 4.5854),
            (250, 4.0978),
            (500, 3.8282),
            (1000, 3.6531),
            (1500, 3.5398),
            (2000, 3.4556),
            (2500, 3.3812),
            (3000, 3.3050),
            (3250, 3.2787),
        ),
    ),
)
