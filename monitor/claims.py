"""Whether a new monitor takes an open one's place, as when a notebook's cell is run again."""

from __future__ import annotations

import linecache
import sys
import traceback
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from monitor.config import Config
from monitor.paths import expanded


@dataclass(frozen=True)
class Claim:
    models: weakref.WeakSet[nn.Module]
    #: None for a default folder.
    folder: Path | None
    #: In a notebook: how many cells had been run, and the line of the cell that led here.
    cell_run: int | None
    cell_line: str

    @staticmethod
    def of(config: Config, models: Iterable[nn.Module]) -> Claim:
        shell = ipython.get_ipython() if (ipython := sys.modules.get("IPython")) else None
        frames = [each for each in traceback.walk_stack(None) if each[0].f_globals is shell.user_ns] if shell else []
        line = linecache.getline(frames[0][0].f_code.co_filename, frames[0][1]) if frames else ""
        folder = config.output_dir and expanded(config.output_dir).absolute()
        return Claim(weakref.WeakSet(models), folder, shell and shell.execution_count, line.strip())

    def replaces(self, earlier: Claim) -> bool:
        """A script may give one model two monitors, each with a folder of its own."""
        shares_a_model = not self.models.isdisjoint(earlier.models)
        if self.cell_run != earlier.cell_run and (shares_a_model or self.cell_line == earlier.cell_line):
            return True
        return self.folder == earlier.folder and (shares_a_model or self.folder is not None)
