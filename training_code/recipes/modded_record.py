"""The record as an experiment, with the figures that its authors published."""

from training_code.recipes.experiment import Experiment, Published
from training_code.recipes.modded import ModdedRecipe

MODDED = Experiment(
    name="modded_nanogpt",
    description="Record 63 of the modded-nanogpt speedrun: 3.28 in 98 seconds on eight H100s.",
    group="modded_nanogpt",
    recipe=ModdedRecipe(),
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
