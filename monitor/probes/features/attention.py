"""Each attention's largest logit and entropy, taken where its kernel is called, so that no model needs to change."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from time import perf_counter
from typing import Any

from torch import Tensor, nn

from monitor import torch_private
from monitor.config.schema import FeatureOptions
from monitor.kernels import features, is_plain, streams
from monitor.loop import Call, Target
from monitor.patching import SharedPatch
from monitor.recording import Recorder
from monitor.resources import read_resource
from monitor.torch_private import dispatch

Figures = Iterator[tuple[Tensor, Tensor]]


class AttentionFeatures:
    def __init__(self, options: FeatureOptions, target: Target, recorder: Recorder) -> None:
        self._options, self._target, self._recorder = options, target, recorder
        self._schedule = recorder.schedule(options, "attention_logit", "attention_entropy")
        self._names: dict[int, str] = {}
        self._last_output_size: object = None
        self._is_measuring = False
        #: The largest value in each row, where the running module has asked for them since its last layer.
        self._maxima: Tensor | None = None

    def attach(self, stack: ExitStack) -> None:
        self._target.calls.follow_when(self._schedule)
        self._target.events.model_changed.subscribe(self._after_model_changed)
        self._target.events.step_ending.subscribe(lambda _: setattr(self, "_maxima", None))
        stack.enter_context(_KERNELS.joined(self))

    def _after_model_changed(self) -> None:
        self._names = {id(module): name for name, module in self._target.modules(self._options)}
        for each in self._target.named_modules():
            if torch_private.own_parameters(each.item) and not torch_private.own_children(each.item):
                self._target.calls[each.item].on_exit.append(self._after_layer)

    def _after_layer(self, call: Call, output: Any) -> None:
        self._last_output_size = output.shape if isinstance(output, Tensor) else None
        self._maxima = None

    def hear(self, family: str, arguments: Mapping[str, Any], result: Any) -> None:
        calls = [call for call in self._target.calls.running[-2:] if not isinstance(call.module, nn.Softmax)]
        if not (self._schedule.due and calls) or self._is_measuring or streams.is_capturing():
            return
        call, name = calls[-1], self._names.get(id(calls[-1].module))
        if name is None or call.rows is None or call.watched is None or call.is_recomputed:
            return
        if not (is_plain(first := next(iter(arguments.values()))) and first.numel()):
            return
        if family == "maximum":
            maxima = result if isinstance(result, Tensor) else result[0]
            if first.dim() >= 3 and maxima.shape == (*first.shape[:-1], 1):
                with torch_private.unobserved():
                    self._maxima = maxima.detach()
            return
        started, self._is_measuring, key = perf_counter(), True, self._recorder.key
        try:
            with features.working_on(first):
                figures = self._of_fused(arguments) if family == "fused" else self._of_softmax(arguments, call.module)
                for largest, entropy in figures:
                    # A row that is all masked has -inf, or the lowest number, as its largest logit.
                    call.rows.measure(key("attention_logit", name), largest.amax())
                    call.rows.measure(key("attention_entropy", name), entropy)
        except Exception as error:
            self._recorder.notes.failure("measuring an attention", error)
        finally:
            self._is_measuring = False
        self._schedule.account.seconds += perf_counter() - started

    def _of_fused(self, arguments: Mapping[str, Any]) -> Figures:
        query, key, mask = arguments["query"], arguments["key"], arguments.get("attn_mask", arguments.get("attn_bias"))
        if query.dim() == 4 and key.numel():
            yield from features.attention_figures(
                query, key, mask, arguments.get("is_causal", False), arguments.get("scale")
            )

    def _of_softmax(self, arguments: Mapping[str, Any], module: nn.Module) -> Figures:
        """Attention's scores have heads, or are square. A router's or a classifier's come straight from a layer."""
        logits = arguments["self"]
        if logits.dim() < 3 or arguments["dim"] not in (-1, logits.dim() - 1):
            return
        is_like_scores = logits.dim() > 3 or logits.shape[1] == logits.shape[2]
        if isinstance(module, nn.MultiheadAttention) or (is_like_scores and logits.shape != self._last_output_size):
            maxima, self._maxima = self._maxima, None
            is_fitting = maxima is not None and maxima.shape[:-1] == logits.shape[:-1]
            yield from features.softmax_figures(logits, maxima if is_fitting else None)


def _kernel(family: str, schema: Any, run: Callable[..., Any], below: Callable[[Any], Any]) -> Callable[..., Any]:
    names = [argument.name for argument in schema.arguments]

    @torch_private.never_compiled
    def intercept(keys: Any, *args: Any, **kwargs: Any) -> Any:
        result = run(below(keys), *args, **kwargs)
        for listener in _KERNELS.members:
            listener.hear(family, dict(zip(names, args, strict=False)) | kwargs, result)
        return result

    return intercept


def _install(stack: ExitStack) -> None:
    for family, operators in read_resource("yaml", "attention_ops.yaml").items():
        for operator in operators:
            stack.enter_context(dispatch.intercepted(operator, partial(_kernel, family)))


_KERNELS: SharedPatch[AttentionFeatures] = SharedPatch(_install)
