"""Names stay text wherever they are shown. The pages are tested in a browser, in test_board_pages.py."""

import csv
import json
import os
import re
import sys
from pathlib import Path

import pytest
import torch
from tensorboard import plugin_util
from torch import nn

from monitor import TrainerMon, open_run
from monitor.cli.main import main
from monitor.delivery import webhook_body
from tests.harness import data, events_in, run_python, sgd

NAMES = [
    '=HYPERLINK("x")',
    "two\nlines, 'quoted'",
    "\r@SUM(1)",
    "<b onclick=x>&amp;<!channel>",
    "[bold red]:smile:[/] [link](x) **y**",
    "\x1b[2J\x1b]0;title\x07\x9b31m\u202e",
    "%s {0} $(x) \\ \udcff",
]
UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e\udcff]")


def record(folder, name, factor):
    """A NaN arises in the module of that name, which a trace and a threshold name too."""
    torch.manual_seed(0)
    model = nn.ModuleDict({name: nn.Linear(6, 3)})
    optimizer = sgd(model)
    config = {
        "trace": {"steps": [1]},
        "targets": ["*", f"{name}?"],
        "alerts": {"thresholds": {"overview/*": {"above": 1e30}}},
    }
    with TrainerMon(config, output_dir=folder, strict=True).monitor(model, optimizer) as mon:
        for step in range(3):
            optimizer.zero_grad()
            mon.watch(name, output := model[name](data(step)))
            output.square().mean().backward()
            mon.log(**{name: 1e31})
            optimizer.step()
            model[name].weight.data *= factor
    return open_run(folder)


@pytest.mark.parametrize("name", NAMES, ids=range(len(NAMES)))
def test_a_name_stays_text(name, capsys, said):
    folder, stored = f"run {name}".replace("/", ""), name.encode(errors="backslashreplace").decode()
    run, _ = record(folder, name, float("nan")), record("other", name, 1.0)
    assert stored in run.stats("activation")["name"].to_pylist()
    commands = [
        ["diagnose", "--all"],
        ["watch", "--once"],
        ["trace"],
        ["compare", "other"],
        ["diff", "other"],
        ["comm"],
    ]
    for command, *more in commands:
        assert main([command, folder, *more]) in (0, 1)
        assert not UNPRINTABLE.search(shown := "".join(capsys.readouterr())), command
        assert not re.search("^lines", shown, re.MULTILINE), command
        if name.isprintable() and command in ("diagnose", "watch", "trace"):
            assert name in " ".join(shown.split()), command
        main([command, folder, *more, "--json"])
        assert all(line.isascii() and json.loads(line) is not None for line in capsys.readouterr().out.splitlines())
    assert said()
    assert all(each.isprintable() for each in said())

    for table in ("stats", "scalars"):
        assert main(["export", folder, "-o", "rows.csv", "--table", table]) == 0
        with Path("rows.csv").open(newline="", encoding="utf-8") as file:
            cells = {row["name"] for row in csv.DictReader(file)}
        assert cells & {stored, f"'{stored}", f"overview/{stored}"}
        assert not any(cell.startswith(tuple("=+-@\t\r")) for cell in cells)

    assert main(["report", folder, "-o", "report.html"]) == 0
    assert "<b onclick" not in Path("report.html").read_text()

    for alert in run.alerts():
        body = json.loads(webhook_body(alert, folder))
        assert not re.search("[<>]", body["text"])
        assert not UNPRINTABLE.search(body["text"])
        assert body["text"].count("\n") == 2

    values = [each for event in events_in((run.path / "rank0").rename("rank0")) for each in event.summary.value]
    texts = [each.tensor.string_val[0] for each in values if each.tag.startswith("trainermon/")]
    assert len(texts) > 1
    for text in texts:
        assert set(re.findall(r"<(\w+)", plugin_util.markdown_to_safe_html(text))) == {"pre", "code"}


def test_a_letter_that_the_locale_lacks_is_printed_as_an_escape():
    Path("a.json").write_text('{"name": "\\u6a21"}')
    Path("b.json").write_text("{}")
    command = [sys.executable, "-m", "monitor", "diff", "a.json", "b.json"]
    result = run_python(command, check=False, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert (result.returncode, result.stderr) == (1, "") and 'name: "\\u6a21"' in result.stdout
