"""Finds the user's line behind a collective, and whether the config wants the call."""

from __future__ import annotations

import os
import re
import sys
from pathlib import PurePath
from types import CodeType, FrameType

from monitor.code_sites import site_text
from monitor.config.schema import CollectiveOptions
from monitor.resources import read_resource

#: Code that is generated without end must not fill memory.
MAX_CODES = 10_000
UNKNOWN = "(no user frame)"


def label_of(site: str) -> str:
    """`file:function`, which survives an edit of the script."""
    match = re.fullmatch(r"(.*)\[\w+\] (.*)", site, re.DOTALL)
    return f"{PurePath(match[1]).name}:{match[2]}" if match else site


#: A line's `path[line] function` if it can be a site, and whether it matches `include` and `skip`.
_Verdict = tuple[str | None, bool, bool]
#: Whether any line of some code can be a site, or matches a filter, and the verdict of each line.
_CodeVerdict = tuple[bool, bool, dict[int | None, _Verdict]]


class SiteFinder:
    """Each line of code meets the regexes once."""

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
        #: By the code's id. Most frames are passed over by their code alone.
        self._verdicts: dict[int, _CodeVerdict] = {}
        self._codes: list[CodeType] = []

    def find(self, frame: FrameType | None, outer_frame: FrameType | None = None) -> str | None:
        """None for a call that is not to be recorded. Where the stack ends, it goes on from `outer_frame`."""
        site, is_included, verdicts = None, not self._include, self._verdicts
        while True:
            if frame is None:
                if outer_frame is None:
                    return site or UNKNOWN if is_included else None
                frame, outer_frame = outer_frame, None
            try:
                has_site, is_filtered, by_line = verdicts[id(frame.f_code)]
            except KeyError:
                has_site, is_filtered, by_line = self._judge(frame)
            if is_filtered or (has_site and site is None):
                text, includes, skips = by_line[frame.f_lineno]
                if skips:
                    return None
                site, is_included = site or text, is_included or includes
                if site and is_included and not self._skip:
                    return site
            frame = frame.f_back

    def is_users(self, frame: FrameType, line: int | None) -> bool:
        by_line = (self._verdicts.get(id(frame.f_code)) or self._judge(frame))[2]
        return by_line.get(line, by_line[None])[0] is not None

    def _judge(self, frame: FrameType) -> _CodeVerdict:
        code = frame.f_code
        is_builtin = f"{frame.f_globals.get('__name__')}.".startswith(self._ignored_modules)
        is_builtin = is_builtin or code.co_filename.startswith(self._ignored_folders)
        by_line = {}
        for line in {None, code.co_firstlineno, *(line for _, _, line in code.co_lines())}:
            text = site_text(code, line)
            is_blacklisted = _matches(self._blacklist, text)
            is_ignored = is_builtin or is_blacklisted or _matches(self._ignored, text)
            is_included = not is_blacklisted and _matches(self._include, text)
            by_line[line] = None if is_ignored else text, is_included, _matches(self._skip, text)
        if len(self._codes) >= MAX_CODES:
            self._verdicts.clear()
            self._codes.clear()
        self._codes.append(code)  # so that its id stays its own
        sites, included, skipped = map(any, zip(*by_line.values(), strict=True))
        return self._verdicts.setdefault(id(code), (sites, included or skipped, by_line))


def _matches(patterns: list[re.Pattern[str]], text: str) -> bool:
    return any(pattern.search(text) for pattern in patterns)
