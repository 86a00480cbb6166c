"""A line of code in words: `path[line] function`, as users' filters match it and runs store it."""

from __future__ import annotations

import re
from pathlib import PurePath
from types import CodeType


def site_text(code: CodeType, line: int | None) -> str:
    return f"{code.co_filename}[{line}] {code.co_name}"


def short_site(site: str) -> str:
    """`train.py:23`, which terminals and editors can follow."""
    match = re.fullmatch(r"(.*)\[(\d+)\] .*", site, re.DOTALL)
    return f"{PurePath(match[1]).name}:{match[2]}" if match else site
