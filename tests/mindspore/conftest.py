import os

os.environ.setdefault("GLOG_v", "3")

import mindspore as ms
import pytest
from mindspore import ops


@pytest.fixture(autouse=True)
def working_add(monkeypatch):
    """The `mint` optimizers are for Ascend. They update through `add_`, which on a CPU leaves a parameter as it was."""

    def add_(self, other, *, alpha=1):
        ops.assign(self, self + (other * alpha).astype(self.dtype))
        return self

    monkeypatch.setattr(ms.Parameter, "add_", add_, raising=False)
