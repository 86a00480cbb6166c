"""The arguments and methods of msprobe's `TrainerMon`, in terms of ours."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from monitor.config import Config, load_config
from monitor.loop.ranks import find_rank
from monitor.msprobe.files import Job
from monitor.msprobe.tables import TableProbe
from monitor.records import Probe

#: In order. The last two say nothing that cannot be seen from the model and the optimizer.
_ARGUMENTS = "config_file_path", "process_group", "params_have_main_grad", "opt_ty"


class MsprobeCalls(ABC):
    config: Config

    @abstractmethod
    def monitor(self, model: Any, optimizer: Any, *, step: int = 0) -> Any: ...

    @abstractmethod
    def watch(self, name: str, tensor: Any) -> None: ...

    @abstractmethod
    def _change_config(self, config: Config) -> None: ...

    def set_monitor(
        self,
        model: Any,
        optimizer: Any,
        grad_acc_steps: int = 1,
        tp_group: Any = None,
        dp_group: Any = None,
        start_iteration: int = 0,
    ) -> None:
        """msprobe's name for `monitor`. Micro-batches are inferred, so `grad_acc_steps` need not be right."""
        self._job.is_tensor_duplicate = tp_group is not None and dist.get_rank(tp_group) > 0
        self._job.is_data_duplicate = dp_group is not None and dist.get_rank(dp_group) > 0
        self.monitor(model, optimizer, step=start_iteration)

    def monitor_gnorm_with_ad(self, model: Any, optimizer: Any = None, *args: Any, **kwargs: Any) -> None:
        """An older name of `set_monitor`."""
        self.set_monitor(model, self._wrapped_optimizer if optimizer is None else optimizer, *args, **kwargs)

    def set_wrapped_optimizer(self, optimizer: Any) -> None:
        self._wrapped_optimizer = optimizer

    def adhoc_check(
        self,
        target_tensor: Any,
        module_name: str,
        tensor_name: str,
        rank_list: Sequence[int] = (),
        ops_list: Sequence[str] = (),
    ) -> None:
        """`watch`, under the name `<module_name>.<tensor_name>`. Every statistic is stored."""
        if not rank_list or (place := find_rank()) is None or place[0] in rank_list:
            self.watch(f"{module_name}.{tensor_name}", target_tensor)

    def reload_xy(self, xy_distribution: bool = False) -> None:
        """Turns the modules' inputs and outputs on or off."""
        config = self.config
        keys = {
            name: getattr(config, name).model_copy(update={"enabled": xy_distribution})
            for name in ("activations", "inputs")
        }
        if config.msprobe is not None:
            keys["msprobe"] = config.msprobe.model_copy(update={"xy_distribution": xy_distribution})
        self._change_config(load_config(config, **keys))

    def _take_arguments(self, config: Any, positional: Sequence[Any], named: dict[str, Any]) -> Any:
        """Removes msprobe's from `named`, and returns the config."""
        if len(positional) >= len(_ARGUMENTS):
            raise TypeError("TrainerMon takes a config, and then config keys by name, as in TrainerMon(every=10).")
        given = dict(zip(_ARGUMENTS[1:], positional, strict=False))
        given |= {name: named.pop(name) for name in _ARGUMENTS if name in named}
        if not isinstance(group := given.get("process_group"), dist.ProcessGroup | None):
            raise TypeError(f"TrainerMon's second argument is msprobe's process_group, not a {type(group).__name__}.")
        self._job, self._wrapped_optimizer = Job(group), None
        return given.get("config_file_path", config)

    def _table_probe(self, config: Config) -> Probe:
        return TableProbe(config, self._job)
