"""Finds the user's line behind a call."""

from __future__ import annotations

from types import CodeType, FrameType
from typing import NamedTuple

from monitor.collectives.sites import SiteFinder
from monitor.config.schema import CollectiveOptions
from monitor.torch_private import modes, stacks
from monitor.tracing.catalogue import listing

#: Code and line.
Site = tuple[CodeType, int]
_RELAYS = (*modes.RELAYS, "monitor.tracing", "torch.utils._device")


class _Verdict(NamedTuple):
    is_users: bool
    is_relay: bool
    is_hidden: bool
    is_engine: bool


def _is_within(module: str, packages: tuple[str, ...] | list[str]) -> bool:
    return f"{module}.".startswith(tuple(f"{each}." for each in packages))


class Callers:
    def __init__(self) -> None:
        self._finder = SiteFinder(CollectiveOptions())
        self._verdicts: dict[int, _Verdict] = {}
        self._codes: list[CodeType] = []

    def site(self, frame: FrameType | None) -> Site | None:
        """None for a call that autograd makes by itself."""
        while frame is not None:
            verdict = self._verdicts.get(id(frame.f_code)) or self._judge(frame)
            if verdict.is_users:
                return frame.f_code, frame.f_lineno
            frame = None if verdict.is_engine else frame.f_back
        return None

    def is_plumbing(self, frame: FrameType | None) -> bool:
        while frame is not None:
            verdict = self._verdicts.get(id(frame.f_code)) or self._judge(frame)
            if not verdict.is_relay:
                return verdict.is_hidden
            frame = frame.f_back
        return False

    def _judge(self, frame: FrameType) -> _Verdict:
        module = str(frame.f_globals.get("__name__"))
        is_hidden = _is_within(module, listing()["hidden_callers"])
        is_users = not is_hidden and module != "monitor.patching" and self._finder.is_users(frame, None)
        verdict = _Verdict(is_users, _is_within(module, _RELAYS), is_hidden, stacks.is_backward_engine(frame))
        self._codes.append(frame.f_code)  # so that its id stays its own
        return self._verdicts.setdefault(id(frame.f_code), verdict)
