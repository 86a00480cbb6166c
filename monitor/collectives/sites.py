"""Finds the user's line behind a collective, and whether the config wants the call."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from types import CodeType, FrameType
from typing import NamedTuple

from monitor.config.schema import CollectiveOptions
from monitor.resources import read_resource

#: Code that is generated without end must not fill memory.
MAX_LOCATIONS = 100_000


class Site(NamedTuple):
    #: `path[line] function`
    text: str
    #: `file:function`, which survives an edit of the script.
    label: str


UNKNOWN = Site("(no user frame)", "(no user frame)")


class _Verdict(NamedTuple):
    site: Site | None
    is_included: bool
    is_skipped: bool
    #: Kept alive, as its id is the key.
    code: CodeType


class SiteFinder:
    """Each place in the code meets the regexes once."""

    def __init__(self, options: CollectiveOptions) -> None:
        builtin = read_resource("yaml", "stack_blacklist.yaml")
        self._ignored_modules = tuple(f"{name}." for name in builtin["modules"])
        # Code that a package generates has no module name, but takes a file name inside the package.
        packages = (getattr(sys.modules.get(name), "__path__", ()) for name in builtin["modules"])
        self._ignored_folders = tuple(f"{folder}{os.sep}" for folders in packages for folder in folders)
        self._ignored, self._blacklist, self._include, self._skip = (
            [re.compile(pattern) for pattern in patterns]
            for patterns in (builtin["frames"], options.blacklist, options.include, options.skip)
        )
        self._verdicts: dict[tuple[int, int], _Verdict] = {}

    def find(self, tops: Iterable[FrameType | None]) -> Site | None:
        """None for a call that is not to be recorded. The stack goes on from each of `tops` in turn."""
        site, is_included = None, not self._include
        verdicts = self._verdicts
        for frame in tops:
            while frame is not None:
                verdict = verdicts.get((id(frame.f_code), frame.f_lasti)) or self._judge(frame)
                if verdict.is_skipped:
                    return None
                site = site or verdict.site
                is_included = is_included or verdict.is_included
                if site and is_included and not self._skip:
                    return site
                frame = frame.f_back
        return site or UNKNOWN if is_included else None

    def _judge(self, frame: FrameType) -> _Verdict:
        code = frame.f_code
        text = f"{code.co_filename}[{frame.f_lineno}] {code.co_name}"
        is_blacklisted = any(_matches(self._blacklist, text))
        is_builtin = f"{frame.f_globals.get('__name__')}.".startswith(self._ignored_modules)
        is_builtin = is_builtin or text.startswith(self._ignored_folders)
        is_ignored = is_blacklisted or is_builtin or any(_matches(self._ignored, text))
        verdict = _Verdict(
            None if is_ignored else Site(text, f"{PurePath(code.co_filename).name}:{code.co_name}"),
            not is_blacklisted and any(_matches(self._include, text)),
            any(_matches(self._skip, text)),
            code,
        )
        if len(self._verdicts) >= MAX_LOCATIONS:
            self._verdicts.clear()
        self._verdicts[id(code), frame.f_lasti] = verdict
        return verdict


def _matches(patterns: list[re.Pattern[str]], text: str) -> Iterator[object]:
    return (pattern.search(text) for pattern in patterns)
