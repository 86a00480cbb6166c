"""Shows a MindSpore optimizer to the probes with torch's `param_groups` and `state`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import mindspore as ms
import torch
from torch import Tensor, nn

from monitor.integrations.mindspore import private
from monitor.integrations.mindspore.cells import OPTIMIZERS, Mirror
from monitor.integrations.mindspore.tensors import Viewer
from monitor.loop.holdings import Holding
from monitor.loop.managed import ManagedOptimizer

#: Attributes of an `nn` optimizer, and their keys in a group of torch's.
_SETTINGS = {
    "eps": "eps", "epsilon": "eps", "momentum": "momentum", "dampening": "dampening", "nesterov": "nesterov",
    "use_nesterov": "nesterov", "use_amsgrad": "amsgrad", "rho": "rho",
}  # fmt: skip
#: `stat` says whether `nn.SGD` has made its first step.
_NOT_STATE = "learning_rate", "stat"
#: Those whose counter starts at -1.
_COUNTS_FROM_BELOW = ms.mint.optim.AdamW


class CellOptimizer(ManagedOptimizer):
    """For `nn.Optimizer`, and for the optimizers of `mint.optim` and `experimental.optim`, which have groups."""

    def __init__(self, original: Any, mirror: Mirror, viewer: Viewer) -> None:
        super().__init__(original)
        self._mirror, self._viewer = mirror, viewer
        self._foreign: dict[int, nn.Parameter] = {}
        self._by_stand_in: dict[int, Holding] = {}
        self._groups: list[tuple[dict[str, Any], list[nn.Parameter]]] = []
        self._state: dict[Tensor, Any] | None = None
        self.read_groups(with_rates=False)

    def groups(self) -> Iterator[tuple[dict[str, Any], list[nn.Parameter]]]:
        return iter(self._groups)

    def holding_of(self, parameter: nn.Parameter) -> Holding | None:
        return self._by_stand_in.get(id(parameter))

    def loss_scale(self) -> float:
        """What it divides its gradients by."""
        return float(getattr(self.original, "loss_scale", 1.0))

    def read_groups(self, with_rates: bool) -> None:
        """A schedule is a cell to be run, so rates are read only just before the optimizer runs it too."""
        self._by_stand_in = {id(each.parameter): each for each in self._mirror.holdings.values()}
        is_nn = isinstance(self.original, ms.nn.Optimizer)
        groups = self._groups_of_nn(with_rates) if is_nn else map(self._group_of_mint, self.original.param_groups)
        self._groups = [(settings, list(map(self._stand_in, parameters))) for settings, parameters in groups]

    def forget_state(self) -> None:
        self._state = None

    @property
    def state(self) -> dict[Tensor, Any]:  # type: ignore[override]
        if self._state is None:
            parameters, count = self.original.parameters, self._count_steps()
            states: dict[int, dict[str, Any]] = {id(each): {"step": count} for each in parameters}
            for key, owners, tensors in self._state_tuples():
                for parameter, tensor in zip(owners, tensors, strict=True):
                    if (view := self._viewer.view(tensor)) is not None:
                        states[id(parameter)][key] = view
            self._state = {self._stand_in(each): states[id(each)] for each in parameters}
        return self._state

    def _state_tuples(self) -> Iterator[tuple[str, Any, Any]]:
        """State is a `ParameterTuple` with an entry for each parameter. LARS keeps it in an inner optimizer."""
        parameters = self.original.parameters
        inner = [each for each in private.own_children(self.original).values() if isinstance(each, OPTIMIZERS)]
        for optimizer in [self.original, *inner]:
            for key, tensors in private.parameter_tuples(optimizer).items():
                is_state = isinstance(tensors, ms.ParameterTuple) and len(tensors) == len(parameters)
                if is_state and tensors[0] is not parameters[0] and key not in _NOT_STATE:
                    yield key, parameters, tensors
        for group in getattr(self.original, "param_groups", ()):
            for key, tensors in group.items():
                if isinstance(tensors, ms.ParameterTuple) and key != "params":
                    yield key, group["params"], tensors

    def _count_steps(self) -> float | None:
        counters = (getattr(self.original, name, None) for name in ("global_step", "state_step", "step_t"))
        count = self._viewer.number(next((each for each in counters if each is not None), None))
        return None if count is None else count + isinstance(self.original, _COUNTS_FROM_BELOW)

    def _group_of_mint(self, group: dict[str, Any]) -> tuple[dict[str, Any], Any]:
        settings = {key: value for key, value in group.items() if not isinstance(value, ms.ParameterTuple)}
        # `mint.optim.SGD` applies this copy of its rate.
        settings["lr"] = self._viewer.setting(settings.pop("lr_float", group["lr"]))
        return settings, group["params"]

    def _groups_of_nn(self, with_rates: bool) -> list[tuple[dict[str, Any], Any]]:
        """It keeps settings for each parameter. Those that share their rate and decay were given as one group."""
        optimizer, number, count = self.original, self._viewer.setting, len(self.original.parameters)
        common = {key: self._setting(name) for name, key in _SETTINGS.items() if hasattr(optimizer, name)}
        if hasattr(optimizer, "beta2"):
            common["betas"] = self._setting("beta1"), self._setting("beta2")
        # AdaFactor works out a rate of its own under `relative_step`.
        rates = optimizer.get_lr() if with_rates and not getattr(optimizer, "relative_step", False) else None
        sources = optimizer.group_lr if optimizer.is_group_lr else [None] * count
        decays = optimizer.group_weight_decay if optimizer.is_group else [optimizer.weight_decay] * count
        groups: dict[tuple[int, Any], tuple[dict[str, Any], list[Any]]] = {}
        for position, (parameter, source, decay) in enumerate(zip(optimizer.parameters, sources, decays, strict=True)):
            if (key := (id(source), decay if isinstance(decay, float) else id(decay))) not in groups:
                rate = rates[position] if isinstance(rates, tuple) else rates
                # It keeps the decay times its loss scale.
                unscaled = scaled / self.loss_scale() if isinstance(scaled := number(decay), float) else scaled
                groups[key] = {"lr": number(rate), "weight_decay": unscaled, **common}, []
            groups[key][1].append(parameter)
        return list(groups.values())

    def _setting(self, name: str) -> Any:
        value = getattr(self.original, name, None)
        return value if isinstance(value, bool) else self._viewer.setting(value)

    def _stand_in(self, parameter: Any) -> nn.Parameter:
        if (holding := self._mirror.holdings.get(id(parameter))) is not None:
            return holding.parameter
        if id(parameter) not in self._foreign:
            self._foreign[id(parameter)] = nn.Parameter(torch.empty(()).expand(parameter.shape))
        return self._foreign[id(parameter)]
