"""msprobe's `PrecisionDebugger`, on top of a trace."""

from __future__ import annotations

import os
import random
import sys
from contextlib import ExitStack
from typing import Any, ClassVar

import numpy as np
import torch

from monitor.config.debugger import load_debugger_options
from monitor.msprobe.session import Session
from monitor.notes import Notes
from monitor.tracing.functions import rebound, traced


class PrecisionDebugger:
    """As in msprobe there is one in a process, and its methods also work on the class.

    >>> debugger = PrecisionDebugger("config.json")
    >>> debugger.start(model); train_step(); debugger.stop(); debugger.step()
    """

    _session: ClassVar[Session | None] = None
    _custom_apis: ClassVar[dict[tuple[int, str], ExitStack]] = {}

    def __init__(
        self,
        config_path: str | os.PathLike[str] | None = None,
        task: str | None = None,
        dump_path: str | os.PathLike[str] | None = None,
        level: str | None = None,
        step: list[int | str] | None = None,
    ) -> None:
        options = load_debugger_options(config_path, task=task, dump_path=dump_path, level=level, step=step)
        # Scripts that make one in each step go on counting.
        if (session := PrecisionDebugger._session) is None or session.options != options:
            if session is not None:
                session.close()
            PrecisionDebugger._session = Session(options)

    @classmethod
    def start(cls, model: Any = None, token_range: Any = None, rank_id: int | None = None, **others: Any) -> None:
        session = cls._current()
        if token_range is not None or others:
            session.notes.say("PrecisionDebugger.start: the options for inference have no effect here.")
        session.start(model, rank_id)

    @classmethod
    def stop(cls) -> None:
        cls._current().stop()

    @classmethod
    def step(cls) -> None:
        session = cls._current()
        session.move_to(session.step + 1)

    @classmethod
    def set_init_step(cls, step: int) -> None:
        cls._current().move_to(step)

    @classmethod
    def save(cls, variable: Any, name: str, save_backward: bool = True) -> None:
        """Only at `level: debug`."""
        cls._current().save(variable, str(name), save_backward)

    @classmethod
    def register_custom_api(cls, module: Any, api: str, api_prefix: str | None = None) -> None:
        cls.restore_custom_api(module, api)
        name, stack = f"{api_prefix or getattr(module, '__name__', 'Custom')}.{api}", ExitStack()
        if isinstance(module, type):  # it may be a static method
            stack.enter_context(rebound(module, api, name))
        else:
            stack.callback(setattr, module, api, function := getattr(module, api))
            setattr(module, api, traced(function, name))
        cls._custom_apis[id(module), api] = stack

    @classmethod
    def restore_custom_api(cls, module: Any, api: str) -> None:
        if (stack := cls._custom_apis.pop((id(module), api), None)) is not None:
            stack.close()

    @classmethod
    def _current(cls) -> Session:
        if PrecisionDebugger._session is None:
            raise RuntimeError("Make a PrecisionDebugger before calling its methods.")
        return PrecisionDebugger._session


def seed_all(seed: int = 1234, mode: bool = False, rm_dropout: bool = False, is_enhanced: bool = False) -> None:
    """Seeds Python, NumPy, torch and, if it is in use, MindSpore. `mode` asks torch for deterministic algorithms."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    if (mindspore := sys.modules.get("mindspore")) is not None:
        mindspore.set_seed(seed)
        mindspore.manual_seed(seed)
    torch.use_deterministic_algorithms(mode)
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
    if mode:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if rm_dropout or is_enhanced:
        Notes().say("seed_all: rm_dropout and is_enhanced have no effect here. Set the model's dropout to 0.")
