"""placeholder until tuning ends"""

from training_code.recipes.experiment import Sprint

SPRINTS = {
    n: Sprint(tuned={}, curve=((0, 7.6),))
    for n in [*(f"tyler_step_{i}" for i in range(1, 7)), "modded_nanogpt", "track_3"]
}
