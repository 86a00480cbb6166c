"""How long each view takes to draw, in Chromium against a stock TensorBoard, on runs written by the real store."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.tables import heading, row, verdict
from monitor import Config, Frame, Moments
from monitor.heartbeat import Heartbeat
from monitor.notes import Notes
from monitor.records import Attempt, Collective, KeyTable, Place
from monitor.shares import Share
from monitor.store import layout
from monitor.store.writer import StoreWriter

TARGET_SECONDS, REPEATS = 2.0, 3
#: Names, steps and ranks. The long run's names are all of the kind that the heat map shows.
RUNS = {"2,000 names, 100,000 steps": (2000, 100_000, 1), "1,024 ranks, 1,000 names, 100 steps": (1000, 100, 1024)}
STEPS_A_FLUSH, CALLS = 10, 4
VIEWS = {
    "Overview": {"view": "overview"},
    "Layers": {"view": "layers"},
    "Layers, with a layer's curves": {"view": "layers", "name": "blocks.7.layer3"},
    "Ranks": {"view": "ranks"},
    "Communication": {"view": "communication"},
    "Alerts": {"view": "alerts"},
}
#: Resolves to the milliseconds from the start of the tab's frame until its view is on the screen.
_WHEN_DRAWN = """main => new Promise(resolve => {
    const look = () => requestAnimationFrame(() => main.ariaBusy === "false" ? resolve(performance.now()) : look());
    look();
})"""


def generate(folder: Path, names: int, steps: int, ranks: int) -> None:
    random, config = np.random.default_rng(0), Config()
    levels = np.exp(random.normal(size=names))
    tags = [f"overview/{name}" for name in ("loss", "grad_norm", "lr", "step_seconds", *range(19))]
    members = f"0-{ranks - 1}"
    places = [
        Place("all_reduce", "0", f"train.py[{n}] step", f"blocks.{n}", "backward", members, -1) for n in range(CALLS)
    ]
    for rank in range(ranks):
        table, writer = KeyTable(), StoreWriter(Attempt(config, folder, rank, ranks, 0, Notes(), job=1))
        for index in range(names):
            table.shares[table.id_of("activation", f"blocks.{index // 20}.layer{index % 20}")] = Share(rank, ranks)
        moments = np.tile([4096.0, 0, 0, 0, -4, 4, 0, 1], (names, 1))
        for step in range(steps):
            rows = names * (step < 100 or step % config.write_every == 0)
            moments[:rows, -1] = levels[:rows] * (1 + 0.1 * random.random(rows))
            noise = (1 + 0.1 * random.random(len(tags))).tolist()
            calls = tuple(
                Collective(place, step * CALLS + n, 4096, step * CALLS + n, noise[n] / 100, True, step)
                for n, place in enumerate(places)
            )
            frame = Frame(
                *(step, float(step), table, np.arange(rows), Moments(moments[:rows].copy())),
                scalars=dict(zip(tags, noise, strict=True)),
                collectives=calls,
                portions={f"{kind}/{rank:016x}": noise[1] for kind in ("grad", "grad_applied", "weight", "update")},
                signals={"step_seconds": noise[3], "blocked_seconds": sum(noise[:CALLS]) / 100, "batch": noise[5]}
                | {"local_norm": noise[6], "optimizer_steps": step + 1.0, "memory/process": 1e9},
            )
            writer.write(frame)
            if (step + 1) % STEPS_A_FLUSH == 0:
                writer.flush()
        writer.close()
        beat = Heartbeat(
            rank=rank,
            world_size=ranks,
            job=1,
            host=f"node{rank // 8}",
            pid=1,
            process_started=0,
            step=steps,
            has_closed=True,
        )
        (layout.rank_folder(folder, rank) / layout.HEARTBEAT_FILE).write_text(beat.model_dump_json())


def report(arguments: argparse.Namespace) -> None:
    from benchmarks.browser import address_of, chromium, tensorboard

    heading("Seconds until a view is drawn", "run", "view", "first request to a new server", "later", "target")
    for label, sizes in RUNS.items():
        with tempfile.TemporaryDirectory() as folder, chromium() as browser:
            generate(Path(folder), *sizes)
            for view, selection in VIEWS.items():
                times = np.zeros((REPEATS, 2))
                for pair in times:
                    with tensorboard(Path(folder)) as url:
                        for visit in range(2):
                            page = browser.new_page(viewport={"width": 1600, "height": 900})
                            page.goto(address_of(url, **selection))
                            tab = page.frame_locator("iframe")
                            pair[visit] = tab.locator("main").evaluate(_WHEN_DRAWN) / 1000
                            assert tab.locator(".problem").is_hidden() and tab.locator("main .card").count()
                            page.close()
                first, later = np.median(times, axis=0)
                row(label, view, f"{first:.2f}", f"{later:.2f}", verdict(max(first, later), TARGET_SECONDS, "g"))
