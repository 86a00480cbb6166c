"""`ModuleTracker`, `CommDebugMode` and `trainermon comm`."""

import json
import threading

import pyarrow as pa
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from monitor import CommDebugMode, ConfigError, ModuleTracker, TrainerMon, open_run
from monitor.analysis.comm import CommSummary
from monitor.cli.main import main
from monitor.loop import locator
from tests import strategies
from tests.harness import TINY, Function, data, gpt_loss, mlp
from tests.ranks import on_ranks


class Spy(nn.Module):
    """Notes, from inside autograd, where the tracker believes it is."""

    def __init__(self, seen, label, inner=None):
        super().__init__()
        self.seen, self.label, self.inner = seen, label, inner or nn.Linear(6, 6)

    def forward(self, x):
        note = self.note

        class Noting(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                note()
                return x.clone()

            @staticmethod
            def backward(ctx, grad):
                note()
                return grad

        return Noting.apply(self.inner(x)).tanh()

    def note(self):
        self.seen.append((self.label, self.seen.tracker.current, self.seen.tracker.phase))


class Seen(list):
    def __init__(self):
        self.events, self.stack = [], []

    def track(self, model):
        self.tracker = ModuleTracker(model, self.enter, self.exit)
        return self.tracker

    def enter(self, name, phase):
        self.events.append((name, phase))
        self.stack.append((name, phase))

    def exit(self, name, phase):
        assert self.stack.pop() == (name, phase)

    def entered(self, phase):
        return [name for name, each in self.events if each == phase]


def spied(seen, run=lambda module, x: module(x)):
    return Function(
        lambda self, x: self.b(run(self.a, self.b(x))), a=Spy(seen, "a", Spy(seen, "a.inner")), b=Spy(seen, "b")
    )


@pytest.mark.parametrize("reentrant", [None, True, False])
def test_the_tracker_is_right_in_forward_backward_and_recomputation(reentrant):
    seen = Seen()
    model = spied(seen) if reentrant is None else spied(seen, lambda a, x: checkpoint(a, x, use_reentrant=reentrant))
    with seen.track(model) as tracker:
        model(data(0)).sum().backward()
        assert (tracker.current, tracker.path, tracker.phase) == ("(root)", (), "")
    assert [label for label, _, _ in seen] == [name for _, name, _ in seen]
    by_phase = {phase: [label for label, _, each in seen if each == phase] for _, _, phase in seen}
    assert by_phase.pop("recompute", None) == (None if reentrant is None else ["a.inner", "a"])
    assert by_phase == {"forward": ["b", "a.inner", "a", "b"], "backward": ["b", "a", "a.inner", "b"]}
    assert seen.entered("forward") == ["(root)", "b", "b.inner", "a", "a.inner", "a.inner.inner", "b", "b.inner"]
    assert seen.entered("backward") == seen.entered("forward")
    assert seen.stack == []


def test_several_passes_can_wait_for_their_backward_and_old_ones_are_forgotten(monkeypatch):
    monkeypatch.setattr(locator, "MIN_TIMELINE", 1)
    monkeypatch.setattr(locator, "PASSES_KEPT", 16)
    seen = Seen()
    with seen.track(model := spied(seen)) as tracker:
        for _ in range(50):
            losses = [model(data(0)).sum(), model.a(data(1)).sum(), model(data(2)).sum()]
            for loss in losses:
                loss.backward()
        assert len(tracker._locator._timelines.own.paths) <= 2 * 16 * 6
    assert [label for label, _, _ in seen] == [name for _, name, _ in seen]


def test_backward_enters_each_module_of_a_gpt_once_in_reverse_and_changes_no_bit():
    from monitor.demo import gpt

    seen, (plain, _), (model, _) = Seen(), gpt.build(TINY), gpt.build(TINY)
    gpt_loss(plain, 0).backward()
    with seen.track(model):
        gpt_loss(model, 0).backward()
    leaves = [
        name for name in seen.entered("forward") if name != "(root)" and not [*model.get_submodule(name).children()]
    ]
    assert sorted(seen.entered("backward")) == sorted(seen.entered("forward"))
    assert [name for name in seen.entered("backward") if name in leaves] == leaves[::-1]
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(model.parameters(), plain.parameters(), strict=True))


def test_a_view_that_is_changed_in_place_is_still_entered_in_backward():
    seen, model = Seen(), nn.Sequential(nn.Linear(6, 6), nn.ReLU(inplace=True), nn.Linear(6, 1))
    with seen.track(model):
        model(data(0, 2, 3, 6)).sum().backward()
    assert seen.entered("backward") == ["(root)", "2", "1", "0"]


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("where", ["forward", "own hook", "backward"])
def test_the_tracker_is_right_after_an_exception(error, where):
    def fail(*_):
        raise error

    seen = Seen()
    model = spied(seen)
    target = model.a.inner.inner
    register = {
        "forward": target.register_forward_pre_hook,
        "own hook": target.register_forward_hook,
        "backward": target.weight.register_hook,
    }
    with seen.track(model) as tracker:
        with register[where](fail), pytest.raises(error):
            model(data(0)).sum().backward()
        assert (tracker.current, tracker.path, seen.stack) == ("(root)", (), [])
        seen.clear()
        model(data(0)).sum().backward()
    assert [(label, label) for label, _, _ in seen] == [each[:2] for each in seen]
    assert (len(seen), seen.stack, len(target._forward_hooks)) == (8, [], 0)


def test_a_modules_own_hooks_and_its_parameters_hooks_are_inside_it():
    model, paths = mlp(), []
    with ModuleTracker({"actor": model}) as tracker:
        for register in (
            model[2].register_forward_pre_hook,
            model[2].register_forward_hook,
            model[2].bias.register_hook,
        ):
            register(lambda *_: paths.append(tracker.path))
        model(data(0)).sum().backward()
    assert paths == [("actor.(root)", "actor.2")] * 3


def test_threads_are_tracked_apart_and_new_modules_are_found():
    def elsewhere(self, x):
        (thread := threading.Thread(target=lambda: paths.append(tracker.path))).start()
        thread.join()
        paths.append(tracker.path)

    model, paths = nn.Sequential(), []
    with ModuleTracker(model) as tracker:
        model.append(Function(elsewhere))
        model(None)
    assert paths == [(), ("(root)", "0")]


def test_install_and_uninstall_can_be_repeated_and_leave_nothing():
    seen, model = Seen(), mlp()
    tracker = seen.track(model)
    for _ in range(2):
        tracker.install().install()
        loss = model(data(0)).sum()
        tracker.uninstall()
        tracker.uninstall()
        loss.backward()
    assert seen.events == [(name, "forward") for name in ["(root)", "0", "1", "2"]] * 2
    assert not nn.modules.module._global_forward_pre_hooks
    with pytest.raises(TypeError, match=r"ModuleTracker\(model\): model should be a torch Module"):
        ModuleTracker("model")


def debug_and_record(rank):
    setup = strategies.fsdp2_and_tensor_parallel()
    with CommDebugMode(setup.model) as comm, TrainerMon(output_dir="run").monitor(setup.model, setup.optimizer):
        setup.train()
    with CommDebugMode(skip="debug_and_record") as skipped, CommDebugMode() as bare:
        dist.barrier()
    return comm.rows(), str(comm), str(skipped), bare.rows()


def without_time(rows):
    return [{key: value for key, value in row.items() if key != "seconds"} for row in rows]


def test_stored_calls_are_listed_in_the_order_of_their_first_call():
    # With this many keys, some collide in Arrow's hash table, which then gives their groups later.
    sites = [f"train.py[{line}]" for line in range(500)]
    same = {"module": "0", "phase": "forward", "op": "all_reduce", "seq": 0, "bytes": 4, "seconds": 1.0}
    summary = CommSummary()
    summary.add_table(pa.Table.from_pylist([same | {"site": site, "observed": True} for site in sites + sites[::-1]]))
    assert [(row["site"], row["calls"]) for row in summary.rows()] == [(site, 2) for site in sites]


def test_comm_and_comm_debug_mode_give_one_table(capsys):
    rows, table, skipped, bare = on_ranks(4, debug_and_record)[3]
    assert main(["comm", "run", "--ranks", "3", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["ranks"], result["steps"]) == ([3], strategies.STEPS)
    assert without_time(result["collectives"]) == without_time(rows)
    assert (skipped, [(row["module"], row["op"]) for row in bare]) == ("No collectives.", [("(root)", "barrier")])

    assert main(["comm", "run", "--ranks", "3"]) == 0
    heading, _, *lines = capsys.readouterr().out.splitlines()
    assert heading == "Summed over rank 3 and 3 steps."
    assert [line.split()[:3] for line in lines] == [line.split()[:3] for line in table.splitlines()]
    stored = open_run("run").collectives(ranks=3).to_pylist()
    assert lines[1].split()[:4] == [
        "(root)",
        str(len(stored)),
        f"{sum(row['bytes'] for row in stored) / 1024:.3g}",
        "KiB",
    ]
    at = next(index for index, line in enumerate(lines) if line.startswith("      blocks.2.down "))
    # Each of 6 micro-batches sums 6 rows of 6 float64 values.
    assert lines[at + 1].split()[:5] == ["-", "all_reduce", "forward", "6", f"{6 * 288 / 1024:.3g}"]
    assert "strategies.py[" in lines[at + 1]

    assert main(["comm", "run", "--op", "gather"]) == 0
    assert "No collective matches" in capsys.readouterr().out
    assert main(["comm", "nowhere"]) == 2


def test_comm_debug_mode_refuses_a_bad_filter_and_a_second_entry():
    with pytest.raises(ConfigError, match="skip"):
        CommDebugMode(skip="(")
    with CommDebugMode() as comm, pytest.raises(RuntimeError, match="in use"), comm:
        pass
