"""Each recipe's entry in the race at sprint scale.

The values come from the searches in `tuning/speedrun.toml`. A curve is the mean of
five seeds that tuning never used.
"""

from training_code.recipes.experiment import Sprint

SPRINTS = {
    "tyler_step_1": Sprint(
        tuned={"steps": 1260, "adam_lr": 0.0043, "warmup_share": 0.4, "val_every": 100},
        curve=((0, 7.657), (200, 5.309), (400, 4.592), (1000, 4.092), (1260, 3.909)),
    ),
    "tyler_step_2": Sprint(
        tuned={"steps": 264, "adam_lr": 0.00491, "warmup_share": 0.025},
        curve=((0, 7.785), (50, 5.227), (100, 4.581), (150, 4.301), (264, 3.904)),
    ),
    "tyler_step_3": Sprint(
        tuned={"steps": 240, "adam_lr": 0.0158, "muon_lr": 0.0017},
        curve=((0, 7.803), (50, 4.789), (100, 4.539), (150, 4.335), (240, 3.907)),
    ),
    "tyler_step_4": Sprint(
        tuned={"steps": 243, "adam_lr": 0.01, "muon_lr": 0.0015},
        curve=((0, 7.803), (50, 4.735), (100, 4.486), (150, 4.286), (243, 3.908)),
        caveat="No gain here, since it changes only how the tokens are read.",
    ),
    "tyler_step_5": Sprint(
        tuned={"steps": 237, "adam_lr": 0.0161, "muon_lr": 0.00159},
        curve=((0, 7.802), (50, 4.781), (100, 4.532), (150, 4.327), (237, 3.914)),
        caveat="No gain here, since so short a run's logits stay far below the cap.",
    ),
    "tyler_step_6": Sprint(
        tuned={"steps": 239, "adam_lr": 0.0177, "muon_lr": 0.00178},
        curve=((0, 7.802), (50, 4.795), (100, 4.544), (150, 4.359), (239, 3.92)),
        caveat="No gain here, since so small a model makes little use of a longer context.",
    ),
    "modded_nanogpt": Sprint(
        tuned={"steps": 147, "adam_lr": 0.032, "muon_lr": 0.092},
        curve=((0, 7.624), (50, 5.307), (100, 4.309), (147, 3.903)),
    ),
    "track_3": Sprint(
        tuned={"steps": 200, "head_lr": 0.0318, "muon_lr": 0.0333},
        curve=((0, 7.625), (50, 4.567), (100, 4.158), (150, 3.879), (200, 3.73)),
    ),
}
