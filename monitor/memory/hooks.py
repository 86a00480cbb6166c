"""Hooks give the figures that a trace cannot see."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from monitor.wording import quoted

if TYPE_CHECKING:
    from monitor.memory.evaluator import Evaluator

Runner = Callable[["Evaluator"], object]
Decorated = TypeVar("Decorated")

_NAME = "hook_name"
_FORM = 'Write `@staticmethod`, `@hook_runner("model-name")` and `def run_hooks(evaluator):`.'
#: By name, in lower case.
HOOK_CLASSES: dict[str, type[MemEvalHook]] = {}


def hook_runner(name: str) -> Callable[[Decorated], Decorated]:
    """Names a hook. It then applies by itself to a model whose class, or Hugging Face `model_type`, has that name."""
    if not isinstance(name, str) or not name.strip():
        raise TypeError('hook_runner needs a name that is not empty, as in @hook_runner("model-name").')

    def named(function: Decorated) -> Decorated:
        setattr(getattr(function, "__func__", function), _NAME, name.strip())
        return function

    return named


class MemEvalHook:
    """Subclass it to tell `estimate_memory` of custom kernels, routing or offloading.

    >>> class Offloaded(MemEvalHook):
    ...     @staticmethod
    ...     @hook_runner("my-model")
    ...     def run_hooks(evaluator):
    ...         evaluator.set_category("optimizer_state", 0)
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "run_hooks" not in vars(cls):
            if not cls.get_hooks():
                raise TypeError(f"{cls.__name__} has no run_hooks. {_FORM}")
            return
        name = _checked_name(cls.__name__, vars(cls)["run_hooks"])
        if (earlier := HOOK_CLASSES.get(name.lower())) is not None and not _is_defined_again(earlier, cls):
            raise TypeError(f"{earlier.__name__} already has a hook named {quoted(name)}. Rename {cls.__name__}'s.")
        HOOK_CLASSES[name.lower()] = cls

    @classmethod
    def get_hooks(cls) -> dict[str, Runner]:
        """Those of this class and all its ancestors, by name. Ancestors come first, so a later figure stands."""
        owners = (each for each in reversed(cls.__mro__) if issubclass(each, MemEvalHook))
        runners = [vars(each)["run_hooks"].__func__ for each in owners if "run_hooks" in vars(each)]
        return {getattr(runner, _NAME): runner for runner in runners}


def _checked_name(owner: str, method: Any) -> str:
    if not isinstance(method, staticmethod):
        raise TypeError(f"{owner}.run_hooks should be a static method. {_FORM}")
    if not hasattr(method.__func__, _NAME):
        raise TypeError(f"{owner}.run_hooks lacks @hook_runner. {_FORM}")
    signature = inspect.signature(method.__func__)
    kinds = [each.kind for each in signature.parameters.values()]
    if kinds not in ([inspect.Parameter.POSITIONAL_OR_KEYWORD], [inspect.Parameter.POSITIONAL_ONLY]):
        raise TypeError(f"{owner}.run_hooks{signature} should take the evaluator, and nothing else. {_FORM}")
    return str(getattr(method.__func__, _NAME))


def _is_defined_again(earlier: type[MemEvalHook], later: type[MemEvalHook]) -> bool:
    """As when a notebook's cell is run twice."""
    is_same = (earlier.__module__, earlier.__qualname__) == (later.__module__, later.__qualname__)
    return is_same and "<locals>" not in later.__qualname__ and earlier not in later.__mro__
