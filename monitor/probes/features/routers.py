"""How each MoE router spreads its tokens. A router is known by its place: beside E experts, and giving E scores."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from monitor import torch_private
from monitor.config import TargetedOptions
from monitor.config.schema import FeatureOptions
from monitor.kernels import features
from monitor.kernels.unpacking import PLAIN_TYPES, computable
from monitor.loop import Call, Target
from monitor.loop.tensors import tensors_by_path
from monitor.recording import Recorder
from monitor.wording import some_of

_SHARES = "router_load", "router_probability"
KINDS = ("router_entropy", *_SHARES, "router_similarity")


def _sized(values: Iterable[Any]) -> list[Tensor]:
    """A lazy module's parameters have no shape before its first call."""
    return [each for each in values if isinstance(each, Tensor) and not nn.parameter.is_lazy(each)]


def _adapted(module: nn.Module) -> nn.Module:
    """The layer inside PEFT's wrappers, or the module itself."""
    inner = torch_private.own_children(module).get("base_layer")
    return module if inner is None else _adapted(inner)


def _experts_in(module: nn.Module) -> Iterator[tuple[nn.Module, list[nn.Module], int]]:
    """What holds them, the modules that run them, and their number."""
    for holder in (module, *module.children()):
        members = list(holder.children())
        if isinstance(holder, nn.ModuleList | nn.ModuleDict):
            if holder is not module and len(members) > 1 and len(set(map(type, members))) == 1:
                yield holder, members, len(members)
        elif not isinstance(holder, nn.Conv1d | nn.ConvTranspose1d):
            stacked = [
                each for each in _sized(_adapted(holder).parameters(recurse=False)) if each.dim() == 3 and len(each) > 1
            ]
            if stacked:
                yield holder, ([holder] if holder is not module else []), len(stacked[0])


def _scorer_in(module: nn.Module, experts: int | None) -> nn.Module | None:
    """The last layer of a router, whose weight has a row for each expert."""
    layers = [
        each
        for each in _adapted(module).modules()
        if [w.ndim for w in _sized([torch_private.peek_at(each, "weight")])] == [2]
    ]
    if not layers or isinstance(layers[-1], nn.Embedding | nn.EmbeddingBag):
        return None
    return next((each for each in reversed(layers) if experts in (None, _weight(each).shape[0])), None)


def _weight(layer: nn.Module) -> Tensor:
    weight: Tensor = torch_private.peek_at(layer, "weight")
    return weight


class RouterFeatures:
    def __init__(self, options: FeatureOptions, target: Target, recorder: Recorder) -> None:
        self._options, self._target, self._recorder = options, target, recorder
        self._schedule = recorder.schedule(options, *KINDS)
        self._routers: list[_Router] = []
        self._shares = _StepShares(recorder)
        target.events.step_ending.subscribe(self._shares.measure)
        target.calls.follow_when(self._schedule)
        target.events.model_changed.subscribe(self._find_routers)
        target.events.forward_started.subscribe(self._before_forward)

    def _find_routers(self) -> None:
        target, self._routers = self._target, []
        names = {id(module): name for name, module in target.modules(self._options)}
        if globs := self._options.router_targets:
            chosen = dict(target.modules(TargetedOptions(targets=globs, exclude=self._options.exclude or ())))
            tops = {name: each for name, each in chosen.items() if name.rpartition(".")[0] not in chosen}
            for name, module in tops.items():
                if (scorer := _scorer_in(module, None)) is not None:
                    self._add(name, module, scorer)
            if names and not self._routers:
                self._recorder.notes.say(f"features.router_targets: {some_of(globs)} match no module with a matrix.")
            return
        for named in target.named_modules():
            for holder, runners, count in _experts_in(named.item):
                sizes = {size for each in _sized(holder.parameters()) for size in each.shape}
                for child in named.item.children():
                    scorer = _scorer_in(child, count) if child is not holder and id(child) in names else None
                    is_small = sum(1 for _ in child.parameters()) <= 6
                    if scorer is not None and is_small and _weight(scorer).shape[1] in sizes:
                        router = self._add(names.pop(id(child)), child, scorer)
                        target.calls[named.item].on_enter.append(router.before_layer)
                        for runner in runners:
                            if runner in target.calls:
                                target.calls[runner].on_enter.append(router.before_expert)

    def _add(self, name: str, module: nn.Module, scorer: nn.Module) -> _Router:
        self._routers.append(router := _Router(name, scorer, self._recorder, self._schedule, self._shares))
        if scorer is not module and scorer in self._target.calls:
            self._target.calls[scorer].on_exit.append(router.after_scorer)
        self._target.calls[module].on_exit.append(router.after_router)
        return router

    def _before_forward(self) -> None:
        for router in self._routers:
            router.before_layer()


class _StepShares:
    """The experts' shares of all of a step's tokens. A small micro-batch leaves experts idle that the step does not."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        #: By key: the shares so far, and of how many tokens.
        self._so_far: dict[int, tuple[Tensor, int]] = {}

    def add(self, key_id: int, shares: Tensor, tokens: int) -> None:
        earlier, count = self._so_far.get(key_id, (shares, 0))
        self._so_far[key_id] = earlier.lerp(shares, tokens / (count + tokens)) if count else shares, count + tokens

    def measure(self, is_finished: bool) -> None:
        so_far, self._so_far = self._so_far, {}
        for key_id, (shares, _) in so_far.items():
            self._recorder.rows.measure(key_id, shares)


class _Router:
    def __init__(self, name: str, scorer: nn.Module, recorder: Recorder, schedule: Any, shares: _StepShares) -> None:
        self._shares = shares
        self._name, self._scorer, self._recorder, self._schedule = name, scorer, recorder, schedule
        self._scores: Any = None
        #: A classifier's head may have as many classes as the model has blocks, but it comes after them.
        self._is_after_experts = False

    def before_layer(self, *_: Any) -> None:
        self._is_after_experts = False

    def before_expert(self, *_: Any) -> None:
        self._is_after_experts = True

    def after_scorer(self, call: Call, output: Any) -> None:
        self._scores = output

    def after_router(self, call: Call, output: Any) -> None:
        inner, self._scores = self._scores, None
        if not self._schedule.due or call.rows is None or call.is_recomputed or self._is_after_experts:
            return
        weight = _weight(self._scorer)
        # The last layer inside it may give noise, so it serves only if nothing that is returned does.
        fitting = self._scores_in(output) or self._scores_in(inner)
        is_whole = type(weight) in PLAIN_TYPES and weight.dim() == 2
        with features.working_on(weight):
            if fitting:
                if not (known := [own for each in fitting if (own := computable(each, -1)) is not None]):
                    self._recorder.notes.say(
                        f"{self._name} gets no router figures, as its scores are spread over ranks.", "router"
                    )
                    return
                scores, *others = (each.detach() for each in known)
                # Llama 4 gives the chosen experts' scores first, with zeros for the rest.
                for other in (each for each in others if each.shape == scores.shape):
                    scores = torch.where(scores.all() | ~other.all(), scores, other)
            elif (
                is_whole and call.args and type(call.args[0]) is Tensor and call.args[0].shape[-1:] == weight.shape[1:]
            ):
                scores = call.args[0].float() @ weight.float().T  # it returns only the chosen experts
            else:
                return
            figures = [*features.router_figures(scores, self._choices_in(output, scores))] if scores.numel() else []
            figures += [features.mean_cosine(weight)] if figures and is_whole else []
            for kind, figure in zip(KINDS, figures, strict=False):
                key_id = self._recorder.key(kind, self._name)
                # Other rows are those of a pass in eval mode, which may yet be dropped.
                if kind in _SHARES and call.rows is self._recorder.rows:
                    self._shares.add(key_id, figure, scores.shape[:-1].numel())
                else:
                    call.rows.measure(key_id, figure)

    def _scores_in(self, output: Any) -> list[Tensor]:
        given = [tensor for _, tensor in tensors_by_path(self._name, [output], self._recorder.notes)]
        return [
            each for each in given if each.is_floating_point() and each.shape[-1:] == _weight(self._scorer).shape[:1]
        ]

    def _choices_in(self, output: Any, scores: Tensor) -> Tensor | None:
        """A few whole numbers for each token."""
        for _, each in tensors_by_path(self._name, [output], self._recorder.notes):
            if type(each) is Tensor and each.dtype in (torch.int32, torch.int64) and each.dim() > 1:
                has_all_tokens = each.shape[:-1].numel() == scores.shape[:-1].numel()
                if has_all_tokens and 0 < each.shape[-1] < scores.shape[-1]:
                    return each
        return None
