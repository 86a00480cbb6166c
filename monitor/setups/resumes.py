"""What a run's resumes have changed in its setup."""

from __future__ import annotations

import math
import os
import re
from itertools import pairwise

from monitor.setups.difference import diff
from monitor.setups.runs import of_attempts
from monitor.setups.values import Setup
from monitor.wording import quoted, some_of, the_rest

MAX_LISTED = 5
#: These change as training goes on.
_MOVING = re.compile(r"fingerprints\..*|optimizer.*\.lr")
#: An argument with one of these words says where to resume from, unless it also has one of the others.
_RESUMING = frozenset({"checkpoint", "ckpt", "from", "load", "restore", "resume"})
_HOW = frozenset({
    "activation", "activations", "bit", "gradient", "layers", "no", "only", "optim", "optimizer", "rng", "scheduler",
    "strict",
})  # fmt: skip
#: OneCycleLR and CyclicLR move these too, and leave the setting `max_momentum` beside them.
_CYCLED = re.compile(r"\.(momentum|betas)$")


def changes_at_resumes(path: str | os.PathLike[str], last_step: float = math.inf) -> list[str]:
    """A sentence for each, the latest first."""
    lines = []
    for (_, earlier), (attempt, setup) in pairwise(of_attempts(path)):
        found = diff(earlier, setup)
        keys = [key for key in [*found.changed, *found.added, *found.removed] if not _moves_by_itself(key, setup)]
        if keys and attempt.first_step <= last_step:
            lines.append(
                f"A resume or new stage at step {attempt.first_step:,} changed {some_of(keys, 8)}. "
                f"Give diff its folder, {quoted(attempt.folder)}, for the values."
            )
    return lines[::-1][:MAX_LISTED] + the_rest(lines, MAX_LISTED, "So did {} earlier ones.")


def _moves_by_itself(key: str, setup: Setup) -> bool:
    is_cycled = _CYCLED.search(key) and _CYCLED.sub(".max_momentum", key) in setup
    return bool(_MOVING.fullmatch(key) or is_cycled or _says_where_to_resume(key))


def _says_where_to_resume(key: str) -> bool:
    """Unlike `--no-load-optim` or `--checkpoint-activations`, which change how training goes on."""
    words = set(re.findall("[a-z]+", key.lower()))
    return key.startswith(("arguments.", "trainer.")) and bool(words & _RESUMING) and not words & _HOW
