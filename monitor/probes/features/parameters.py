"""Each weight matrix's spectrum, and how well each gradient agrees with its momentum."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from monitor import torch_private
from monitor.config.schema import FeatureOptions
from monitor.kernels import features, is_plain
from monitor.loop import Call, Target
from monitor.loop.holdings import Holding
from monitor.loop.managed import MasterHolding
from monitor.loop.optimizers import state_of
from monitor.recording import Recorder, Rows
from monitor.records import owner_of
from monitor.wording import some_of

#: Their weights have three dimensions, as a stack of experts has.
_CONVOLUTIONS = nn.Conv1d, nn.ConvTranspose1d
#: Their output channels come second, within each group.
_TRANSPOSED = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
_MOMENTA = ("exp_avg", "momentum_buffer")


def _has_floats(tensor: Any) -> bool:
    """Megatron's FSDP gathers a weight only after the monitor's hook. Until then it has a shape and no memory."""
    is_float = is_plain(tensor) and tensor.is_floating_point()
    return is_float and tensor.numel() > 0 and tensor.untyped_storage().nbytes() > 0


def _is_never_whole(parameter: Tensor, is_split: bool) -> bool:
    """Where the monitor can read it. ZeRO-3 gathers after the monitor's hook, and Megatron's pieces look whole."""
    return hasattr(parameter, "ds_id") or (is_split and getattr(parameter, "tensor_model_parallel", False))


class Spectra:
    """Of the weights after the step. FSDP has a whole matrix only while its module runs, so there it is read then."""

    def __init__(self, options: FeatureOptions, target: Target, recorder: Recorder) -> None:
        self._options, self._target, self._recorder = options, target, recorder
        self._schedule = recorder.schedule(options, "spectral_norm", "stable_rank")
        self._whole: dict[str, Holding] = {}
        self._measured: set[str] = set()
        target.events.model_changed.subscribe(self._name_parameters)
        target.events.step_ending.subscribe(self._before_step_ends)

    def _name_parameters(self) -> None:
        target = self._target
        pairs = zip(target.parameter_names(self._options), target.holdings, strict=True)
        chosen = {name: holding for name, holding in pairs if name is not None}
        is_split = any(len(each.ranks_with_the_same_data()) > 1 for each in target.managed)
        if cut := [name for name, holding in chosen.items() if _is_never_whole(holding.parameter, is_split)]:
            for name in cut:
                del chosen[name]
            self._recorder.notes.say(
                f"{some_of(cut)} get no spectrum, as this rank has only a piece of each.", "spectra"
            )
        self._whole = {name: holding for name, holding in chosen.items() if type(holding) is Holding}
        modules = {each.name: each.item for each in target.named_modules()}
        self._convolutions = {name for name, each in modules.items() if isinstance(each, _CONVOLUTIONS)}
        self._transposed_groups = {name: each.groups for name, each in modules.items() if isinstance(each, _TRANSPOSED)}
        for name in chosen.keys() - self._whole.keys():
            owner, _, attribute = name.rpartition(".")
            if owner in modules:
                watched, read = target.calls[modules[owner]], partial(self._while_gathered, name, attribute)
                watched.on_exit.append(read)
                # Megatron may wait for its gather only in the module's own hook, which follows the monitor's.
                if not isinstance(chosen[name], MasterHolding):
                    watched.on_enter.append(read)
        if len(chosen) > len(self._whole):
            target.calls.follow_when(self._schedule)

    def _while_gathered(self, name: str, attribute: str, call: Call, _: Any) -> None:
        if self._schedule.due and call.rows is self._recorder.rows and name not in self._measured:
            self._measure(self._recorder.rows, name, torch_private.peek_at(call.module, attribute))

    def _before_step_ends(self, is_finished: bool) -> None:
        for name, holding in self._whole.items() if is_finished and self._schedule.due else ():
            self._measure(self._recorder.rows, name, holding.weight())
        self._measured.clear()

    def _measure(self, rows: Rows, name: str, weight: Any) -> None:
        if not (_has_floats(weight) and weight.dim() > 1):
            return
        owner = owner_of(name)
        with features.working_on(weight):
            weight = weight.detach()
            if (groups := self._transposed_groups.get(owner)) and not len(weight) % groups:
                weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
            if 1 < len(weight) < weight.numel():
                self._measured.add(name)
                # Flattened, a stack of experts could never have a rank above their number.
                is_stacked = weight.dim() == 3 and "expert" in name and owner not in self._convolutions
                figures = (features.spectra if is_stacked else features.spectrum)(weight)
                for kind, figure in zip(self._schedule.kinds, figures, strict=True):
                    rows.measure(self._recorder.key(kind, name), figure)


class SignAgreement:
    """Against the momentum before this step, since afterwards it holds the gradient itself."""

    def __init__(self, options: FeatureOptions, target: Target, recorder: Recorder) -> None:
        self._options, self._target, self._recorder = options, target, recorder
        self._schedule = recorder.schedule(options, "sign_agreement")
        target.events.gradients_final.subscribe(self._measure)

    def _measure(self, optimizer: Optimizer) -> None:
        if not self._schedule.due:
            return
        target, states = self._target, state_of(optimizer)
        names = target.parameter_names(self._options)
        for position in target.positions_of(optimizer):
            holding, name = target.holdings[position], names[position]
            state = states.get(holding.parameter) or {}
            momentum = next((state[key] for key in _MOMENTA if isinstance(state.get(key), Tensor)), None)
            if name is None or momentum is None:
                continue
            both = [each for each in (holding.gradient(), holding.state(momentum)) if each is not None]
            pieces = list(map(torch_private.local_values, both))
            if len(pieces) == 2 and all(map(_has_floats, pieces)) and pieces[0].numel() == pieces[1].numel():
                with torch_private.unobserved():
                    hits = features.same_signs(pieces[0], pieces[1].to(pieces[0].device).reshape(pieces[0].shape))
                self._recorder.rows.add_share(self._recorder.key("sign_agreement", name), hits, pieces[0].numel())
