"""Parity cases: small runs of upstream's own code, which this code must reproduce."""

import json
from pathlib import Path

from training_code.engine.runtime import Runtime
from training_code.recipes import EXPERIMENTS
from training_code.verify.harness import Deviation
from training_code.verify.parity import ladder, modded

CASES = Path(__file__).parent / "cases"


def run_case(path: Path, home: Path, runtime: Runtime) -> list[Deviation]:
    """Train the case in the empty folder `home`, and compare every expected value."""
    case = json.loads(path.read_bytes())
    recipe = EXPERIMENTS[case.get("recipe", path.stem)].recipe
    family = {"ladder": ladder, "track3": ladder, "modded": modded}[recipe.kind]
    return list(family.compare(case, recipe, home, runtime))
