"""A Ray job. This driver runs once, and has every node throw darts at a circle."""

import os
import random

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


@ray.remote
def throw(seed: int) -> float:
    darts, draw = int(os.environ["DARTS"]), random.Random(seed).random
    return 4 * sum(draw() ** 2 + draw() ** 2 < 1 for _ in range(darts)) / darts


ray.init()
places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in ray.nodes()]
guesses = ray.get([throw.options(scheduling_strategy=at).remote(n) for n, at in enumerate(places)])
print(f"{len(guesses)} nodes put pi at {sum(guesses) / len(guesses):.3f}")
