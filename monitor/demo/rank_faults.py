"""Faults of a job of several ranks, under DDP."""

from __future__ import annotations

import os
import signal
import time

import torch
import torch.distributed as dist
from torch import Tensor

from monitor.demo.faults import change_output, fault, with_one_nan
from monitor.demo.recipe import Recipe
from monitor.records import ROOT

CULPRIT = 1
_ON_ONE = {"ranks": 3, "at": 20, "culprits": (CULPRIT,)}
_ON_ALL = {"ranks": 2, "at": 20}


def _flip(tensor: Tensor, bit: int) -> Tensor:
    tensor.view(-1).view(torch.int32)[7] ^= 1 << bit
    return tensor


@fault("replica_drift", **_ON_ONE)
def flipped_weight_bit(recipe: Recipe) -> str:
    """The lowest bit of one weight flips on one rank."""
    if recipe.rank == CULPRIT:
        _flip(recipe.module(recipe.workload.layer).weight.data, 0)
    return f"{recipe.workload.layer}.weight"


@fault("unsynced_gradients", **_ON_ALL)
def bypassed_ddp(recipe: Recipe) -> str:
    """The loop calls ddp.module in place of ddp."""
    recipe.network = recipe.model
    return ""


@fault("loop_mismatch", **_ON_ONE)
def unclipped_rank(recipe: Recipe) -> str:
    """The gradients are clipped on all ranks but one."""
    recipe.clip_to = None if recipe.rank == CULPRIT else 0.01
    return ""


@fault("duplicate_data", within=5, **_ON_ALL)
def same_data(recipe: Recipe) -> str:
    """All ranks seed their data alike."""
    recipe.batches = recipe.workload.batches(7)
    return ROOT


@fault("rank_outlier", **_ON_ONE)
def flipped_gradient_bit(recipe: Recipe) -> str:
    """An exponent bit of one gradient flips on one rank."""
    step = recipe.step
    if recipe.rank == CULPRIT:
        weight = recipe.module(recipe.workload.layer).weight
        weight.register_hook(lambda gradient: _flip(gradient.contiguous().clone(), 30) if recipe.step == step else None)
    return f"{recipe.workload.layer}.weight"


@fault("nonfinite", **_ON_ONE)
def nan_on_one_rank(recipe: Recipe) -> str:
    """One rank makes a NaN, and the all-reduce spreads it."""
    return change_output(recipe, recipe.workload.layer, with_one_nan if recipe.rank == CULPRIT else lambda same: same)


def _average_metric() -> None:
    dist.all_reduce(torch.ones(1))


def _log_metrics(recipe: Recipe, is_averaged: bool = True) -> None:
    def log() -> None:
        if is_averaged:
            _average_metric()
        dist.barrier()

    recipe.after_update = log


@fault("collective_mismatch", prepare=_log_metrics, hangs=True, within=1, **_ON_ONE)
def skipped_collective(recipe: Recipe) -> str:
    """One rank leaves out an all_reduce, and the job hangs."""
    _log_metrics(recipe, recipe.rank != CULPRIT)
    code = _average_metric.__code__
    return f"all_reduce at {code.co_filename}[{code.co_firstlineno + 1}] {code.co_name}"


@fault("straggler", within=30, **_ON_ONE)
def slow_rank(recipe: Recipe) -> str:
    """One rank takes a fifth of a second longer for each step."""
    if recipe.rank == CULPRIT:
        recipe.before_forward = lambda: time.sleep(0.2)
    return ""


@fault("rank_lost", hangs=True, **_ON_ONE)
def killed_rank(recipe: Recipe) -> str:
    """One rank is killed."""
    if recipe.rank == CULPRIT:
        recipe.before_step = lambda: os.kill(os.getpid(), signal.SIGKILL)
    return ""
