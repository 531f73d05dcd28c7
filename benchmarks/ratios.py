"""How a measure is printed: a ratio, its two sides, and its target."""


def report(
    measure: str,
    ours: float,
    theirs: float,
    unit: str,
    *,
    at_least: float = 0.0,
    at_most: float = float("inf"),
) -> None:
    ratio = ours / theirs
    target = f"at least {at_least:g}" if at_least else f"at most {at_most:g}"
    verdict = "met" if at_least <= ratio <= at_most else "MISSED"
    sides = " against ".join(f"{side:,.{0 if side >= 100 else 1}f}" for side in (ours, theirs))
    print(f"{measure}: {ratio:.2f} times ({sides} {unit}). Target {target}: {verdict}")
