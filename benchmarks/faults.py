"""Plants every fault and runs every healthy case, and prints the tables of docs/detection.md."""

import argparse
import logging
import multiprocessing
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks import healthy, peer_rules
from benchmarks.tables import heading, row
from monitor import open_run
from monitor.demo.trial import FAULTS, Trial

SEEDS, STEPS = 3, 500
#: msprobe's rules are given every step. The rules here see every step anyway.
CONFIG = {"write_every": 1, "gradients": {"applied": True}, "stats": [], "strict": True}


def fresh(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    return folder


def in_own_process(function, *arguments):
    """So that no run inherits another's heap, which would hide a leak."""
    context = multiprocessing.get_context("forkserver")
    ours, theirs = context.Pipe()
    (process := context.Process(target=_answer, args=(theirs, function, arguments))).start()
    theirs.close()
    result = ours.recv()
    process.join()
    return result


def _answer(pipe, function, arguments) -> None:
    pipe.send(function(*arguments))


def run_trial(trial: Trial) -> Trial:
    logging.getLogger("trainermon").disabled = True
    list(trial.losses())
    return trial


def report_faults(folder: Path, names: list[str], has_peer: bool) -> None:
    peer_columns = ("msprobe: alarm in time", "placed", "false alarms") * has_peer
    heading("Planted faults", "fault", "rule", "models", "found", "placed", "delay", "false alarms", *peer_columns)
    for fault in (FAULTS[name] for name in names):
        ours, peers, delays = [], [], []
        for workload in fault.workloads:
            path = fresh(folder / f"{fault.name}-{workload}")
            trial = in_own_process(run_trial, Trial(fault.name, workload, CONFIG | {"output_dir": path}, 0, "fork"))
            run = open_run(path)
            verdict, window = run.diagnose(), range(fault.at, fault.at + fault.within + 1)
            is_found = verdict is not None and verdict.rule == fault.rule and verdict.step in window
            ranks = fault.culprits or tuple(range(fault.ranks))
            is_placed = is_found and (verdict.name, verdict.ranks) == (trial.place, ranks)
            ours.append((is_found, is_placed, sum(each.step < fault.at for each in run.alerts())))
            delays += [trial.hang_seconds if fault.hangs else verdict.step - fault.at] if is_found else []
            if has_peer:
                found = peer_rules.anomalies(run)
                # Its earlier alarms are forgiven, and a module counts as its parameter.
                in_time = [each.name for each in found if each.step in window]
                is_placed = bool(in_time and trial.place) and _module_of(in_time[0]) == _module_of(trial.place)
                peers.append((bool(in_time), is_placed, sum(each.step < fault.at for each in found)))
        delay = f"{max(delays):.0f}{' s' * fault.hangs}" if delays else ""
        cells = [f"{sum(column):,}" for column in (*zip(*ours, strict=True), *zip(*peers, strict=True))]
        row(f"`{fault.name}`", f"`{fault.rule}`", len(ours), *cells[:2], delay, *cells[2:])


def _module_of(name: str) -> str:
    return name.removesuffix(".weight").removesuffix(".bias")


def report_healthy(folder: Path, names: list[str], has_peer: bool) -> None:
    title = f"Healthy runs: {SEEDS} seeds of {STEPS} steps"
    heading(title, "run", "errors and warnings", "notes", *["msprobe's alarms"] * has_peer)
    for name in names:
        alerts, theirs = [], 0
        for seed in range(SEEDS):
            path = fresh(folder / f"{name}-{seed}")
            in_own_process(healthy.train, name, seed, STEPS, CONFIG | {"output_dir": path})
            alerts += open_run(path).alerts()
            theirs += len(peer_rules.anomalies(open_run(path))) if has_peer else 0
        notes = sum(alert.severity == "note" for alert in alerts)
        row(healthy.RUNS[name].label, len(alerts) - notes, notes, *[f"{theirs:,}"] * has_peer)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.faults", description=__doc__)
    parser.add_argument("names", nargs="*", help="faults and healthy runs (default: all)")
    parser.add_argument("--peer", type=Path, help="the folder that msprobe is installed in (default: leave it out)")
    parser.add_argument("--keep", type=Path, help="keep the runs in this folder")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - {*FAULTS, *healthy.RUNS}:
        parser.error(f"no such fault or run: {', '.join(unknown)}")
    if arguments.peer:
        sys.path.append(str(arguments.peer.absolute()))
    multiprocessing.get_context("forkserver").set_forkserver_preload(["benchmarks.healthy", "monitor.demo.trial"])
    with tempfile.TemporaryDirectory() as temporary:
        for report, known in ((report_faults, FAULTS), (report_healthy, healthy.RUNS)):
            if names := [name for name in arguments.names or known if name in known]:
                report(arguments.keep or Path(temporary), names, bool(arguments.peer))


if __name__ == "__main__":
    main()
