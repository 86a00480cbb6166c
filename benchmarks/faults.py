"""Plants every fault and runs every healthy case, and prints the tables of docs/detection.md."""

import argparse
import logging
import multiprocessing
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks import healthy, peer_rules
from benchmarks.processes import in_own_process
from benchmarks.tables import heading, row
from monitor import open_run
from monitor.demo.trial import FAULTS, Trial

SEEDS, STEPS = 3, 500
#: msprobe's rules are given every step. The rules here see every step anyway.
CONFIG = {"write_every": 1, "gradients": {"applied": True}, "stats": [], "strict": True}
OURS = "TrainerMon"

#: For `OURS` and each of msprobe's settings.
Totals = dict[str | peer_rules.Setting, Counter[str]]


def fresh(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    return folder


def run_trial(trial: Trial) -> Trial:
    logging.getLogger("trainermon").disabled = True
    list(trial.losses())
    return trial


def report_faults(folder: Path, names: list[str], totals: Totals) -> None:
    has_peer = len(totals) > 1
    columns = "fault", "rule", "models", "found", "placed", "delay", "false alarms"
    heading("Planted faults", *columns, *["msprobe names the module"] * has_peer)
    for fault in (FAULTS[name] for name in names):
        tallies, delays = {judge: Counter() for judge in totals}, []
        for workload in fault.workloads:
            path = fresh(folder / f"{fault.name}-{workload}")
            trial = in_own_process(run_trial, Trial(fault.name, workload, CONFIG | {"output_dir": path}, 0, "fork"))
            run = open_run(path)
            verdict, window = run.diagnose(), range(fault.at, fault.at + fault.within + 1)
            is_found = verdict is not None and verdict.rule == fault.rule and verdict.step in window
            ranks = fault.culprits or tuple(range(fault.ranks))
            is_placed = is_found and (verdict.name, verdict.ranks) == (trial.place, ranks)
            module = _module_of(trial.place)
            has_module = module in map(_module_of, run.stats(list(peer_rules.PHASES))["name"].unique().to_pylist())
            tallies[OURS].update(trials=1, with_module=has_module, in_time=is_found, placed=is_placed)
            early = sum(each.step < fault.at for each in run.alerts())
            tallies[OURS].update(named=is_placed and has_module, early=early)
            delays += [trial.hang_seconds if fault.hangs else verdict.step - fault.at] if is_found else []
            found = peer_rules.anomalies(run) if has_peer else []
            for setting in totals.keys() - {OURS}:
                # Its earlier alarms are forgiven, and a module counts as its parameter.
                in_time = [_module_of(each.name) for each in setting.keeps(found) if each.step in window]
                early = sum(each.step < fault.at for each in setting.keeps(found))
                tallies[setting].update(in_time=bool(in_time), named=in_time[:1] == [module], early=early)
        for judge, tally in tallies.items():
            totals[judge].update(tally)
        ours, delay = tallies.pop(OURS), f"{max(delays):.0f}{' s' * fault.hangs}" if delays else ""
        label = f"`{fault.name}`" + f", under `{fault.preset}`" * (fault.preset != "default")
        best = [max(each["named"] for each in tallies.values()) if ours["with_module"] else ""] if has_peer else []
        cells = [int(ours[key]) for key in ("trials", "in_time", "placed")]
        row(label, f"`{fault.rule}`", *cells, delay, ours["early"], *(each and int(each) for each in best))


def _module_of(name: str) -> str:
    return name.partition(":")[0].removesuffix(".weight").removesuffix(".bias")


def report_healthy(folder: Path, names: list[str], totals: Totals) -> None:
    heading(f"Healthy runs: {SEEDS} seeds of {STEPS} steps", "run", "errors and warnings", "notes")
    for name in names:
        alerts = []
        for seed in range(SEEDS):
            path = fresh(folder / f"{name}-{seed}")
            in_own_process(healthy.train, name, seed, STEPS, CONFIG | {"output_dir": path})
            alerts += (ours := open_run(path).alerts())
            found = peer_rules.anomalies(open_run(path)) if len(totals) > 1 else []
            for judge, tally in totals.items():
                alarms = len(ours if judge == OURS else judge.keeps(found))
                tally.update(healthy=1, alarmed=alarms > 0, alarms=alarms)
        notes = sum(alert.severity == "note" for alert in alerts)
        row(healthy.RUNS[name].label, len(alerts) - notes, notes)


def report_totals(totals: Totals) -> None:
    ours = totals[OURS]
    columns = {
        "in_time": f"alarm in time, of {ours['trials']}",
        "named": f"module named first, of {int(ours['with_module'])}",
        "early": "alarms before the fault",
        "alarmed": f"healthy runs with an alarm, of {ours['healthy']}",
        "alarms": "alarms in those",
    }
    heading("In all", "", *columns.values())
    for judge, tally in totals.items():
        label = OURS if judge == OURS else f"msprobe at {judge.threshold:,}, on {judge.switches}"
        row(label, *(f"{int(tally[key]):,}" for key in columns))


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
    totals = {judge: Counter() for judge in [OURS, *peer_rules.SETTINGS * bool(arguments.peer)]}
    with tempfile.TemporaryDirectory() as temporary:
        for report, known in ((report_faults, FAULTS), (report_healthy, healthy.RUNS)):
            if names := [name for name in arguments.names or known if name in known]:
                report(arguments.keep or Path(temporary), names, totals)
    report_totals(totals)


if __name__ == "__main__":
    main()
