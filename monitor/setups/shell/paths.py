"""Follows both ways where only running could tell which a script takes, and joins what they leave behind."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

from monitor.setups.shell.launchers import ONLY_IF, in_short
from monitor.setups.shell.state import State, Status, Variables
from monitor.setups.shell.unknowns import negated
from monitor.setups.values import Setup, are_same

Action = Callable[[], Status]


class Place(NamedTuple):
    """Where a jump lands. Of two, the nearer is the greater."""

    #: How many loops, functions and shells lie around it.
    depth: int
    kind: str


class Jump(Exception):
    """`continue`, `break`, `return` or `exit`."""

    def __init__(self, place: Place, status: Status = True) -> None:
        self.place, self.status = place, status


@dataclass
class _Way:
    condition: str
    changes: Variables
    launches: list[Setup]
    status: Status
    jump: Jump | None


@dataclass
class _Parked:
    """A way that has jumped, and waits for the others to get there."""

    condition: str
    jump: Jump
    variables: Variables


class Paths:
    def __init__(self, state: State) -> None:
        self._state = state
        self.launches: list[Setup] = []
        #: Those of the ways that are being followed, outermost first.
        self.conditions: list[str] = []
        self._parked: list[_Parked] = []

    def launch(self, setup: Setup) -> None:
        self._state.budget.spend(20 + len(setup) + len(self._parked))
        for parked in self._parked:
            setup = self._only_if(negated(parked.condition), setup)
        self.launches.append(setup)

    def branch(self, status: Status, first: Action, second: Action) -> Status:
        if isinstance(status, bool):
            return first() if status else second()
        ways = [self._follow(status, first), self._follow(negated(status), second)]
        a, b = ways
        self.launches += [self._either_launch(status, *pair) for pair in zip_longest(a.launches, b.launches)]
        if (a.jump and a.jump.place) == (b.jump and b.jump.place):
            for name in {**a.changes, **b.changes}:
                before = self._state.get(name)
                self._state.merge(status, name, a.changes.get(name, before), b.changes.get(name, before))
            kept, result = a, self._either_status(status, a.status, b.status)
        else:
            left, kept = sorted(ways, key=lambda way: (way.jump is None, way.jump and way.jump.place))
            assert left.jump is not None
            # A way that only gives up, as after a failed check, has no bearing on what is launched.
            if left.jump.place.kind != "exit" or left.launches:
                self._parked.append(_Parked(left.condition, left.jump, self._state.snapshot() | left.changes))
            self._state.variables.update(kept.changes)
            result = kept.status
        if kept.jump is not None:
            raise Jump(kept.jump.place, result)
        return result

    def up_to(self, place: Place, action: Action) -> Status:
        """Runs the action, and lands the jumps to `place`."""
        state, leaving = self._state, None
        try:
            status = action()
        except Jump as jump:
            status, leaving = jump.status, None if jump.place == place else jump
        state.budget.spend(len(self._parked) // 16)
        arrived = [each for each in self._parked if each.jump.place == place]
        self._parked = [each for each in self._parked if each.jump.place != place]
        if leaving is not None:
            if not arrived:
                raise leaving
            last, now = arrived.pop(), state.snapshot()
            if leaving.place.kind != "exit":
                self._parked.append(_Parked(negated(last.condition), leaving, now))
            state.variables.update(dict.fromkeys(now) | last.variables)
            status = last.jump.status
        for parked in reversed(arrived):
            state.budget.spend(len(now := state.snapshot()) // 16)
            for name in {**now, **parked.variables}:
                if parked.variables.get(name) is not now.get(name):
                    state.merge(parked.condition, name, parked.variables.get(name), now.get(name))
            status = self._either_status(parked.condition, parked.jump.status, status)
        return status

    def condition_of_jump_to(self, place: Place) -> str | None:
        return next((each.condition for each in reversed(self._parked) if each.jump.place == place), None)

    def repeat(self, condition: str, body: Action) -> None:
        """For a loop that runs an unknown number of times: again, until that makes no further variable unknown."""
        state = self._state
        changed: set[str] = set()
        launched = None
        while True:
            before = state.snapshot()
            self.branch(condition, body, lambda: True)
            launched = len(self.launches) if launched is None else launched
            del self.launches[launched:]
            state.budget.spend(len(before) // 16)
            names = {name for name, variable in state.snapshot().items() if variable != before.get(name)}
            if names <= changed:
                state.variables.update({name: before.get(name) for name in names})
                return
            changed |= names

    def _follow(self, condition: str, action: Action) -> _Way:
        earlier, self.launches, jump = self.launches, [], None
        self.conditions.append(condition)
        with self._state.layer() as changes:
            try:
                status = action()
            except Jump as taken:
                status, jump = taken.status, taken
        self.conditions.pop()
        launches, self.launches = self.launches, earlier
        return _Way(condition, changes, launches, status, jump)

    def _either_status(self, condition: str, a: Status, b: Status) -> Status:
        if a == b:
            return a
        if isinstance(a, bool) and isinstance(b, bool):
            return condition if a else negated(condition)
        ways = (condition, a), (negated(condition), b)
        terms = [given if status is True else f"{given} and {status}" for given, status in ways if status]
        return self._state.unknowns.description(f"({' or '.join(terms)})")

    def _either_launch(self, condition: str, a: Setup | None, b: Setup | None) -> Setup:
        if a is None or b is None:
            return self._only_if(negated(condition) if a is None else condition, a or b or {})
        self._state.budget.spend(len(a) + len(b))
        return {key: self._either_value(condition, a.get(key), b.get(key)) for key in {**a, **b}}

    def _either_value(self, condition: str, a: Any, b: Any) -> Any:
        return a if are_same(a, b) else self._state.unknowns.one_of(condition, in_short(a), in_short(b))

    def _only_if(self, condition: str, setup: Setup) -> Setup:
        self._state.budget.spend(len(setup) // 16)
        conditions = " and ".join([condition, *filter(None, [setup.get(ONLY_IF)])])
        return setup | {ONLY_IF: self._state.unknowns.value(conditions)}
