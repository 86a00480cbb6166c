"""The rules for hangs, on heartbeats as NCCL leaves them: its watchdog aborts a process, and Python sees no error."""

import random

import pytest

from monitor.collectives.ledger import UNRECORDED
from monitor.config.alerts import AlertOptions
from monitor.heartbeat import Call, Heartbeat
from monitor.rules import Judge

CUT_OFF = "RuntimeError: Connection closed by peer [127.0.0.1]:4000"
TIMED_OUT = "RuntimeError: Timed out waiting 60000ms for recv operation to complete"


def beat(rank, calls, idle, age, op="all_reduce", site="train.py[9] main", error="", world_size=4, **ending):
    """Of a rank on another host, which has made so many calls."""
    made = [
        Call(op if seq == 2 else "all_reduce", "default", "0-3", seq, 4, -1, "train.py[8]", True)
        for seq in range(calls)
    ]
    ending |= {"has_closed": True, "is_exiting": True, "is_communicating": True, "error": error} if error else {}
    place = {"job": 1, "host": "", "pid": 1, "process_started": 0, "step": 9, "site": site}
    return Heartbeat(
        rank=rank, world_size=world_size, calls=made, idle_seconds=idle, age_seconds=age, **place, **ending
    )


def alerts_of(beats):
    def fail(part, error):
        raise error

    return Judge(AlertOptions().rule_options(), fail).check_heartbeats(sorted(beats, key=lambda each: each.rank))


def outline(beats):
    return [(alert.rule, alert.severity, alert.ranks) for alert in alerts_of(beats)]


@pytest.mark.parametrize("seed", range(20))
def test_the_rank_that_a_watchdog_aborts_first_is_not_blamed(seed):
    """A launcher may take many seconds to kill the others."""
    draw = random.Random(seed)
    odd, first, *rest = draw.sample(range(4), 4)
    ago = draw.uniform(60, 86_400)

    def outliving(rank, calls, **details):
        later = draw.uniform(0, 30)
        return beat(rank, calls, **{"idle": 600 + later, "age": ago - later, "was_terminated": True} | details)

    waiting = [beat(first, 3, 600, ago), *(outliving(rank, 3) for rank in rest)]
    for details in ({}, {"idle": 0}):
        beats = [*waiting, outliving(odd, 2, site="data.py[3] load", **details)]
        assert outline(beats) == [("long_pause", "error", (odd,))]
        assert "stayed busy at data.py[3] load until, after 10 minutes, " in alerts_of(beats)[0].message
    assert outline([*waiting, outliving(odd, 3, op="broadcast")]) == [("collective_mismatch", "error", (odd,))]
    assert outline([*waiting, beat(odd, 2, 0, ago + 600)]) == [("rank_lost", "error", (odd,))]
    assert outline([*waiting, outliving(odd, 3)]) == [("long_pause", "warning", (first,))]


@pytest.mark.parametrize("idle", [0, 30, 700])
@pytest.mark.parametrize("other_node", [[], [2, 3]])
def test_a_killed_rank_is_told_from_those_that_the_launcher_then_ends(idle, other_node):
    ended = [beat(rank, 3, idle, 99.5, was_terminated=True) for rank in {0, 2, 3}.difference(other_node)]
    waiting = [beat(rank, 3, idle + 99, 0.5) for rank in other_node]
    assert outline([beat(1, 2, idle, 100), *ended, *waiting]) == [("rank_lost", "error", (1,))]


HELD = {"waits_for_device": True, "is_communicating": True}


@pytest.mark.parametrize(("idle", "age", "details"), [(60, 0, HELD), (600, 100, {})], ids=["live", "after watchdogs"])
@pytest.mark.parametrize("is_preempted", [False, True])
def test_a_node_that_dies_level_with_the_others_is_lost_though_nccl_blocks_no_host(idle, age, details, is_preempted):
    others = [beat(rank, 3, idle, age, **details) for rank in range(3)]
    assert outline([*others, beat(3, 3, 0, idle + age, was_terminated=is_preempted)]) == [("rank_lost", "error", (3,))]


def test_a_rank_that_reads_its_loss_is_not_blamed_for_a_stuck_device():
    """It stands there, while the others queue the next step's collectives."""
    ahead = [beat(rank, 5, 60, 0, **HELD) for rank in (1, 2)]
    (alert,) = alerts_of([beat(0, 3, 60, 0, **HELD), *ahead, beat(3, 5, 60, 0, **HELD)])
    assert "ranks 0-3 are alive and waiting for the GPU" in alert.message
    assert outline([beat(0, 3, 60, 0, **HELD), *ahead, beat(3, 3, 60, 0)]) == [("long_pause", "note", (3,))]
    for first in (0, 2):
        ends = [
            {"idle": 600, "age": 100} if rank == first else {"idle": 603, "age": 97, "was_terminated": True}
            for rank in range(4)
        ]
        (alert,) = alerts_of([beat(rank, 5 if rank else 3, **end, **HELD) for rank, end in enumerate(ends)])
        assert (alert.rule, alert.severity) == ("long_pause", "error") and "stayed busy" not in alert.message
        assert "With fewer collectives queued, rank 0 stopped at train.py[9]" in alert.message


def test_a_rank_that_reads_its_loss_is_not_lost_if_a_short_timeout_aborts_it_first():
    ended = [beat(rank, 5, 120, 99.5, was_terminated=True, **HELD) for rank in (1, 2, 3)]
    assert outline([beat(0, 3, 120, 100, **HELD), *ended]) == [("long_pause", "note", (0, 1, 2, 3))]


@pytest.mark.parametrize("details", [{}, HELD])
def test_a_rank_that_lingers_after_sigterm_in_a_long_pause_makes_no_fault_of_the_others(details):
    ended = [beat(rank, 3, 600, 130, was_terminated=True, **details) for rank in (1, 2, 3)]
    assert outline([beat(0, 3, 630, 100, **details), *ended]) == [("long_pause", "note", (0, 1, 2, 3))]


@pytest.mark.parametrize(("later", "ending"), [(300, {"was_terminated": True}), (5, {"error": CUT_OFF})])
def test_a_rank_that_is_preempted_in_a_save_is_lost_however_the_others_end(later, ending):
    others = [beat(rank, 3, 20 + later, 100, **ending) for rank in range(3)]
    assert outline([*others, beat(3, 2, 20, 100 + later, was_terminated=True)]) == [("rank_lost", "error", (3,))]


def test_a_preempted_node_is_lost_if_the_others_wait_and_a_preempted_job_is_no_fault():
    ended = [beat(rank, 2, 0, 100 + rank / 10, was_terminated=True) for rank in range(4)]
    assert outline(ended) == []
    assert outline([*ended[:3], beat(3, 2, 0, 98)]) == [], "its own handler has let it run on"
    (alert,) = alerts_of([*ended[:2], beat(2, 3, 99, 0.5), beat(3, 3, 99, 0.5)])
    assert (alert.rule, alert.ranks) == ("rank_lost", (0, 1)) and "was ended by SIGTERM" in alert.message


def test_a_waiting_rank_that_a_short_timeout_aborts_is_not_lost():
    ended = [beat(rank, 3 - (rank == 2), 120, 99.5, was_terminated=True) for rank in (1, 2, 3)]
    assert [(rule, ranks) for rule, _, ranks in outline([beat(0, 3, 120, 100), *ended])] == [("long_pause", (2,))]


def test_a_timeout_in_a_call_that_all_ranks_made_points_to_the_network():
    (alert,) = alerts_of([beat(rank, 3, 60, 100, error=CUT_OFF if rank else TIMED_OUT) for rank in range(4)])
    assert (alert.rule, alert.severity, alert.ranks) == ("long_pause", "error", (0,))
    assert "after 60 seconds, and no recorded rank was behind" in alert.message and "network" in alert.advice


def test_a_rank_that_arrives_after_the_others_have_timed_out_is_named():
    beats = [*(beat(rank, 3, 60, 100, error=TIMED_OUT) for rank in range(3)), beat(3, 3, 0, 80, error=CUT_OFF)]
    assert outline(beats) == [("long_pause", "error", (3,))]


def test_a_job_that_is_preempted_in_a_checkpoint_gets_a_note():
    (alert,) = alerts_of([beat(rank, 3 - (rank == 0), 700, 100, was_terminated=True) for rank in range(4)])
    assert (alert.severity, alert.ranks) == ("note", (0,))
    assert alert.message == (
        "the job ended in a pause of 12 minutes: rank 0 was busy at train.py[9] main, and ranks 1-3 ended in "
        "all_reduce at train.py[8]."
    )


def test_one_process_that_was_killed_while_idle_is_told_of_only_after_half_an_hour():
    assert outline([beat(0, 0, 1700, 100, world_size=1)]) == []
    assert outline([beat(0, 0, 1900, 100, world_size=1)]) == [("long_pause", "warning", (0,))]


@pytest.mark.parametrize(
    ("op", "found"), [("broadcast", ("collective_mismatch", (1,))), ("all_reduce", ("rank_lost", (0,)))]
)
def test_a_rank_that_gloo_aborts_is_not_blamed_if_the_others_calls_differ(op, found):
    aborted = beat(0, 1, 0, 5, is_process_alive=False)
    others = [beat(rank, 3, 0, 4, op if rank == 1 else "all_reduce", error=CUT_OFF) for rank in (1, 2, 3)]
    assert outline([aborted, *others]) == [(found[0], "error", found[1])]


@pytest.mark.parametrize(("sent", "busy"), [(4, (1,)), (5, (0, 1)), (6, (0, 1))])
def test_a_receive_that_has_returned_still_waits_for_its_send(sent, busy):
    def exchanging(rank, op, count, site):
        calls = [Call(op, "default", "0-1", seq, 4, 1 - rank, "train.py[8]", True) for seq in range(count)]
        update = {"calls": calls, "messages": {f"{op} {1 - rank}": count}}
        return beat(rank, 0, 60, 0.5, site=site, world_size=2).model_copy(update=update)

    (alert,) = alerts_of([exchanging(0, "recv", 5, "train.py[12] log"), exchanging(1, "send", sent, "data.py[3] load")])
    assert (alert.rule, alert.ranks) == ("long_pause", busy)
    assert alert.message.endswith("data.py[3] load, and rank 0 waits in recv at train.py[8].") == (busy == (1,))


def test_a_background_threads_collective_is_no_wait_of_trainings():
    """Rank 0 evaluates while its asynchronous checkpoint waits for rank 1's, and rank 1 waits in a barrier."""
    evaluating, waiting = beat(0, 2, 20, 0.5, world_size=2), beat(1, 3, 20, 0.5, "barrier", world_size=2)
    evaluating.calls.append(Call("all_gather", "side", "0-1", 0, 8, -1, "thread.py[58]", False, True))
    assert outline([evaluating, waiting]) == [("long_pause", "note", (0,))]
    evaluating.stack += ["concurrent/futures/_base.py[451] result", "threading.py[327] wait"]
    assert [alert.rule for alert in alerts_of([evaluating, waiting])] == ["collective_mismatch"]


def test_counts_that_began_apart_make_no_hang_of_a_pause():
    waiting, busy = beat(0, 3, 20, 0.5, "barrier", world_size=2), beat(1, 2, 20, 0.5, world_size=2)
    busy.calls.insert(0, Call("recv", "default", "0-1", 0, 4, 0, "train.py[5]", True))
    busy.messages["recv 0"] = 1
    assert outline([waiting, busy]) == [("long_pause", "note", (1,))]


def test_stages_that_both_send_hang_also_where_the_calls_are_not_recorded():
    beats = [beat(rank, 0, 20, 0.5, world_size=2, stack=["distributed_c10d.py[9] send"]) for rank in (0, 1)]
    for each in beats:
        each.calls.append(Call("send", "default", "0-1", 0, 4, 1 - each.rank, UNRECORDED, True))
    assert [alert.rule for alert in alerts_of(beats)] == ["collective_mismatch"]


def test_a_rank_that_waits_for_one_that_does_not_record_is_not_called_busy():
    (alert,) = alerts_of([beat(1, 3, 20, 0.5, world_size=2, is_communicating=True)])
    assert "rank 1 is alive and waiting, perhaps for a rank that does not record, at train.py[9]" in alert.message
