"""What one setup has that another lacks, and what they have with other values."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from monitor.resources import read_resource
from monitor.setups import ports
from monitor.setups.redaction import HIDDEN
from monitor.setups.runs import IS_PARTIAL
from monitor.setups.values import Setup, are_same, is_unresolved
from monitor.wording import some_of

_SCOPE = re.compile(r"(arguments\.|command[0-9]+\.|)(.*)", re.DOTALL)
_STEP, _OF_THAT_STEP = "fingerprints.step", ("fingerprints.weights", "fingerprints.batch")
#: Not every stored run has keys that begin so.
_OPTIONAL = "loop.", "trainer."


@dataclass(frozen=True)
class Difference:
    """True if there is one."""

    added: Setup
    removed: Setup
    #: The first setup's value and the second's, under the first one's key.
    changed: dict[str, list[Any]]
    #: The second setup's key for a changed setting, where it spells it differently.
    spellings: dict[str, str] = field(default_factory=dict)
    #: What could not be compared.
    notes: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.added or self.removed or self.changed)

    def as_json(self) -> dict[str, Any]:
        return {"added": self.added, "removed": self.removed, "changed": self.changed}


def diff(a: Mapping[str, Any], b: Mapping[str, Any]) -> Difference:
    notes = []
    if partial := [side for side, setup in (("the first", a), ("the second", b)) if setup.get(IS_PARTIAL)]:
        shared = [key for key in a if key in b and key != IS_PARTIAL]
        a, b = {key: a[key] for key in shared}, {key: b[key] for key in shared}
        whose = "Neither run has a" if len(partial) == 2 else f"{partial[0].capitalize()} run has no"
        outcome = f"only {' and '.join(shared)} were compared" if shared else "nothing was compared"
        notes.append(f"{whose} stored setup, so {outcome}.")
    elif ports.side_of_port(a, b) is not None:
        a, b = ports.comparable(a, b)
        notes.append(ports.NOTE)
    if a.get(_STEP, b.get(_STEP)) != b.get(_STEP, a.get(_STEP)):
        a, b = ({key: value for key, value in each.items() if key not in _OF_THAT_STEP} for each in (a, b))
        notes.append("The runs begin at other steps, so their first weights and batches are not compared.")
    for prefix in _OPTIONAL if _STEP in a and _STEP in b else ():
        if not all(any(key.startswith(prefix) for key in each) for each in (a, b)):
            a, b = ({key: value for key, value in each.items() if not key.startswith(prefix)} for each in (a, b))

    only_in_b = {_meaning(key): key for key in b if key not in a}
    partners = {key: key if key in b else only_in_b.pop(_meaning(key), None) for key in a}
    pairs = {key: partner for key, partner in partners.items() if partner is not None}
    changed = {key: [a[key], b[partner]] for key, partner in pairs.items() if not are_same(a[key], b[partner])}
    if alike := [key for key in pairs if key not in changed and is_unresolved(a[key])]:
        notes.append(f"Written alike but unresolved, so they may still differ when run: {some_of(alike, 8)}.")
    if hidden := [key for key in pairs if key not in changed and HIDDEN in str(a[key])]:
        notes.append(f"Secrets are not compared: {some_of(hidden, 8)}.")
    matched = set(pairs.values())
    return Difference(
        added={key: value for key, value in b.items() if key not in matched},
        removed={key: value for key, value in a.items() if key not in pairs},
        changed=changed,
        spellings={key: pairs[key] for key in changed if pairs[key] != key},
        notes=tuple(notes),
    )


def _meaning(key: str) -> str:
    scope, name = _SCOPE.findall(key.replace("-", "_"))[0]
    return str(scope + _first_spellings().get(name, name))


@functools.cache
def _first_spellings() -> dict[str, str]:
    return {spelling: group[0] for group in read_resource("yaml", "setting_aliases.yaml") for spelling in group}
