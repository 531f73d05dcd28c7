"""The record as an experiment, with the figures that its authors published."""

from training_code.recipes.experiment import Experiment, Published, Technique
from training_code.recipes.modded import ModdedRecipe
from training_code.recipes.sprint import SPRINTS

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
