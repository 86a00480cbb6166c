"""Where two runs' learning rates part. A schedule is code, so no stored setup has it."""

from __future__ import annotations

from monitor.analysis.run import Run
from monitor.comparing import tolerance
from monitor.tags import RATE

#: The steps that are read at a time.
WINDOW = 20_000
#: Two ways to compute one schedule may round differently.
ROUNDING = 1e-6


def parting_of_rates(a: Run, b: Run) -> str | None:
    for first in range(max(a.first_step(), b.first_step()), min(a.last_step(), b.last_step()) + 1, WINDOW):
        ours, theirs = (
            run.scalars([RATE, f"{RATE}/*"], run.ranks()[:1], range(first, first + WINDOW)) for run in (a, b)
        )
        for row in tolerance.differing_scalars(ours, theirs, ["step", "name"], ROUNDING).slice(0, 1).to_pylist():
            rates = f"{row['value']:.6g} in the first and {row['value_b']:.6g} in the second"
            return f"The learning rates part at step {row['step']:,}: {row['name']} is {rates}."
    return None
