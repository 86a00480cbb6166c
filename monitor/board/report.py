"""The tab's pages and a run's answers to them, in one file."""

from __future__ import annotations

import base64
import gzip
import hashlib
import html
import json
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from monitor.board import communication, layers, scalars, summary
from monitor.board.pages import page_files
from monitor.board.query import Query
from monitor.board.runs import FollowedRun, name_of
from monitor.store.layout import EXTREME_STATISTICS
from monitor.store.survey import despite_thinning
from monitor.wording import encodable

#: For each statistic, shared out over the whole run and the steps around its alerts. About 15 MB in all.
LAYER_CELLS = 250_000
RANK_CELLS = 100_000
#: The steps on each side of an alert that are kept in full, and for how many alerts.
ALERT_STEPS, DETAILED_ALERTS = 30, 4
_POLICY = "default-src 'none'; script-src data:; style-src 'unsafe-inline'; img-src data:"
_IMPORT = re.compile(r'(?<=from ")\./(?=[\w/.]+\.js")')


def report(paths: Sequence[Path]) -> str:
    """Of two runs, the second is laid over the first."""
    # The callbacks call every run `trainermon`, in a folder such as `runs` of one that the user has named.
    names = [name_of(path, path) for path in paths]
    names = [
        encodable("/".join(path.resolve().parts[-3:])) if name == "trainermon" else name
        for name, path in zip(names, paths, strict=True)
    ]
    if len(set(names)) < len(names):
        names = [f"{name} ({number})" for number, name in enumerate(names, 1)]
    followed = zip(names, map(FollowedRun, paths), strict=True)
    runs = {name: despite_thinning(partial(_answers, run, name), run.survey) for name, run in followed}
    packed = base64.b64encode(gzip.compress(json.dumps(list(runs.items())).encode(), 4, mtime=0)).decode()
    files = page_files()
    # A module at a data: address cannot import by a relative one.
    scripts = {name: _IMPORT.sub("board/", path.read_text("utf-8")) for name, path in files.items() if ".js" in name}
    imports = json.dumps({"imports": {f"board/{name}": _as_address(code) for name, code in scripts.items()}})
    styles = "\n".join(path.read_text("utf-8") for name, path in files.items() if name.endswith(".css"))
    policy = _POLICY.replace("script-src", f"script-src 'sha256-{_digest(imports)}'")
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<title>{html.escape(names[0])} - TrainerMon</title>
<link rel="icon" href="data:,">
<style>{styles}</style>
<script type="importmap">{imports}</script>
<script type="text/plain" id="runs">{packed}</script>
<script type="module" src="{_as_address('import "board/report.js";')}"></script>
<body></body>
</html>
"""


def _answers(run: FollowedRun, name: str) -> dict[str, Any]:
    whole = Query(run=name)
    about = summary.summary(run, whole)
    alerts = [each for each in [about["verdict"], *about["effects"], *about["others"]] if each]
    spans: list[Query] = []
    for alert in alerts:
        rank = alert["ranks"][0] if len(about["ranks"]) > len(alert["ranks"]) > 0 else None
        is_known = any(each.first <= alert["step"] <= each.last and each.rank == rank for each in spans)
        if not is_known and len(spans) < DETAILED_ALERTS and rank in (None, *about["ranks"]):
            first, last = max(0, alert["step"] - ALERT_STEPS), alert["step"] + ALERT_STEPS
            spans.append(Query(run=name, rank=rank, first=first, last=last))
    keys = len(layers.layers(run, Query(run=name, columns=1))["names"])
    cells_a_rank = RANK_CELLS // max(len(about["ranks"]), 1)

    def with_columns(query: Query, columns: int, **changes: object) -> Query:
        return query.model_copy(update={"columns": min(max(columns, 64), 1000), **changes})

    def part(query: Query) -> dict[str, Any]:
        columns = LAYER_CELLS // max(keys, 1)
        return {
            **query.model_dump(include={"rank", "first", "last"}),
            "layers": layers.layer_grids(run, with_columns(query, columns), lambda key: True, EXTREME_STATISTICS),
            "scalars": scalars.job_scalars(run, with_columns(query, 1000, rank=None)),
            "waits": communication.waits(run, query),
            "communication": communication.calls(run, query.model_copy(update={"rank": None})),
        }

    tags = about["tags"] if len(about["ranks"] + about["missingRanks"]) > 1 else []
    return {
        "summary": about,
        "parts": [part(whole), *map(part, spans)],
        "ranks": {tag: scalars.by_rank(run, with_columns(whole, cells_a_rank, tag=tag)) for tag in tags},
        "heartbeats": summary.heartbeats(run, whole),
    }


def _as_address(code: str) -> str:
    return "data:text/javascript;base64," + base64.b64encode(code.encode()).decode()


def _digest(script: str) -> str:
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
