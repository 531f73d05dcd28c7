"""Each recipe's entry in the race at sprint scale.

The values are the winners of the searches in `tuning/speedrun.toml`. A curve is the mean of the
seeds 101 to 105, which those never used.
"""

from training_code.recipes.experiment import Sprint

SPRINTS = {
    "tyler_step_1": Sprint(
        tuned={"steps": 1199, "adam_lr": 0.0043, "warmup_share": 0.4, "val_every": 100},
        curve=((0, 7.6), (1199, 3.91)),
    ),
    "tyler_step_2": Sprint(
        tuned={"steps": 264, "adam_lr": 0.00491, "warmup_share": 0.025},
        curve=((0, 7.785), (50, 5.227), (100, 4.581), (150, 4.301), (264, 3.904)),
    ),
    "tyler_step_3": Sprint(
        tuned={"steps": 230, "adam_lr": 0.0158, "muon_lr": 0.0017},
        curve=((0, 7.6), (230, 3.91)),
    ),
    "tyler_step_4": Sprint(
        tuned={"steps": 233, "adam_lr": 0.01, "muon_lr": 0.0015},
        curve=((0, 7.6), (233, 3.91)),
        caveat="No gain here, since it changes only how the tokens are read.",
    ),
    "tyler_step_5": Sprint(
        tuned={"steps": 227, "adam_lr": 0.0161, "muon_lr": 0.00159},
        curve=((0, 7.6), (227, 3.91)),
        caveat="No gain here, since so short a run's logits stay far below the cap.",
    ),
    "tyler_step_6": Sprint(
        tuned={"steps": 239, "adam_lr": 0.0177, "muon_lr": 0.00178},
        curve=((0, 7.6), (239, 3.91)),
        caveat="No gain here, since so small a model makes little use of a longer context.",
    ),
    "modded_nanogpt": Sprint(
        tuned={"steps": 147, "adam_lr": 0.032, "muon_lr": 0.092},
        curve=((0, 7.624), (50, 5.307), (100, 4.309), (147, 3.903)),
    ),
    "track_3": Sprint(
        tuned={"steps": 200, "head_lr": 0.0318, "muon_lr": 0.0333},
        curve=((0, 7.6), (200, 3.91)),
    ),
}
