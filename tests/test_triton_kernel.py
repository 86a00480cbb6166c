"""The Triton kernel against float64 NumPy. Without a GPU, test_triton_builds.py runs this under the interpreter."""

import ctypes
import math
import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from monitor import Config, open_run
from monitor.kernels import DeviceRows, Kernels, native, on_gpu, selection
from monitor.kernels.device_rows import LAUNCH_SECONDS
from monitor.kernels.spans import span_of
from monitor.notes import Notes
from monitor.recording import Recorder, Rows, measurements
from monitor.recording.measurements import InTransit
from monitor.stats import STATISTICS, compute
from tests.awkward import FLOATS, INTEGERS, filled, strided
from tests.harness import Function, assert_same_weights, data, mlp, sgd, train
from tests.oracle import Oracle, assert_row, to_numpy

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu") if IS_INTERPRETED else torch.device("cuda", 0)
EXAMPLES, LONGEST = (5, 40_000) if IS_INTERPRETED else (60, 6_000_000)
pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning:triton"), *[pytest.mark.gpu] * (not IS_INTERPRETED)]


@pytest.fixture(autouse=True)
def through_triton(monkeypatch):
    monkeypatch.setattr(on_gpu, "DEVICE_TYPE", DEVICE.type)
    if IS_INTERPRETED:  # else the C kernel would take CPU tensors first
        monkeypatch.setattr(selection, "native", SimpleNamespace(IS_BUILT=False, decline=native.decline))
        launcher = on_gpu._checked_launcher(DEVICE)
        put_in_the_drivers_place(monkeypatch, launcher, launcher._measure_tensor)


def put_in_the_drivers_place(monkeypatch, launcher, launch):
    """C then calls `launch(parts, stream, *arguments)`, as Python calls Triton."""
    from monitor.kernels.cuda.direct import Direct, numbers_of

    pointers = ctypes.POINTER(ctypes.POINTER(ctypes.c_int64))

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, *[ctypes.c_uint] * 7, ctypes.c_int64, pointers, ctypes.c_void_p)
    def launch_kernel(function, parts, *others):
        return launch(parts, others[-3], *(each[0] for each in others[-2][:17])) or 0

    questions = (lambda: -1, lambda device: 0, bool) if IS_INTERPRETED else ()
    monkeypatch.setattr(launcher, "direct", Direct(numbers_of(launch_kernel, (0, 0, 0), launcher.sizing), *questions))
    monkeypatch.setattr(launcher, "kept_alive", launch_kernel, raising=False)


def kernel(eps=1e-8):
    return Kernels(eps, say=pytest.fail).gpu


def arrived(launch):
    assert type(launch) is DeviceRows
    moments = InTransit([(range(len(launch)), launch)], [], []).wait().moments
    return [{name: compute(name, moments)[row] for name in STATISTICS} for row in range(len(launch))]


def check(tensor, scale=1.0):
    (row,) = arrived(kernel().measure(tensor, scale))
    assert_row(row, to_numpy(tensor) / float(scale))


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
@settings(max_examples=EXAMPLES)
@given(data=st.data())
def test_any_length_at_any_alignment(dtype, data):
    edges = [tiles * 8192 + offset for tiles in (1, 2, 3) for offset in (-1, 0, 1, 7)]
    longest = LONGEST if dtype in FLOATS[:3] else LONGEST // 20
    count = data.draw(st.sampled_from([each for each in edges if each < longest] or [257]) | st.integers(1, longest))
    offset = data.draw(st.integers(0, 9))
    check(data.draw(filled(count + offset, dtype)).to(DEVICE)[offset:])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.bool], ids=str)
@settings(max_examples=2 * EXAMPLES)
@given(data=st.data())
def test_any_strides(dtype, data):
    values, layout = data.draw(strided(dtype))
    tensor = values.to(DEVICE).as_strided(*layout)
    if (launch := kernel().measure(tensor, 1.0)) is None:
        assert tensor.dim() > 3 or not tensor.numel()
    else:
        assert_row(*arrived(launch), tensor)


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
@settings(max_examples=EXAMPLES)
@given(data=st.data())
def test_a_slice_of_a_larger_tensor(dtype, data):
    width, start, gap = (data.draw(st.sampled_from(each)) for each in ([8, 20, 72, 1000], [0, 4, 8], [0, 4, 8, 24]))
    shape = 3, LONGEST // (5 * width) + 1, start + width + gap
    values = data.draw(filled(math.prod(shape), dtype)).to(DEVICE)
    check(values.view(shape)[:, data.draw(st.integers(0, 1)) :, start : start + width])


def with_first_row(first, rest):
    return torch.cat([torch.full((2048,), first), rest[2048:]]).to(DEVICE)


USUAL = {
    "the gradient of an input of cat": lambda values: values.repeat(2).view(4, -1).to(DEVICE).chunk(2, 1)[1],
    "the same with channels last": lambda values: values.repeat(2).view(-1, 64).bfloat16().to(DEVICE)[:, 32:],
    "a crop": lambda values: values.repeat(4).view(-1, 32, 32).half().to(DEVICE)[:, 8:24, 8:24],
    "Adam's state of a partly unused embedding": lambda values: with_first_row(0.0, 1e-15 * values.square()),
    "padding before large values": lambda values: with_first_row(0.0, 1e25 * values),
    "padding before values far from 0": lambda values: with_first_row(0.0, 100 + values),
}


@pytest.mark.parametrize("case", USUAL)
def test_usual_tensors_need_no_slow_pass(case, monkeypatch):
    from monitor.kernels.cuda import reductions

    if IS_INTERPRETED:  # a compiled kernel can only be held to its result
        monkeypatch.setattr(reductions, "widened", None)
    check(USUAL[case](torch.randn(4 * 8192, generator=torch.Generator().manual_seed(0))))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_ends_of_the_range(dtype):
    info = torch.finfo(dtype)
    for value in (info.max, info.tiny, info.tiny * info.eps * (2**20 if dtype is torch.float64 else 1)):
        check(torch.tensor([value, -value, 0, value] * 2050, dtype=dtype, device=DEVICE))


def test_a_loss_scale_is_divided_out_before_zeros_are_counted_also_from_the_device():
    tensor = (torch.randn(9000) * 1e-8 * 65536).to(DEVICE)
    check(tensor, 65536.0)
    check(tensor, torch.tensor(65536.0, device=DEVICE))


def test_the_zero_threshold_is_exact_where_float32_cannot_hold_it():
    near = torch.tensor(1e-8)
    check(torch.stack([near, near.nextafter(near * 2), near.nextafter(near * 0)]).repeat(3000).to(DEVICE))


def test_a_list_of_any_sizes_and_dtypes_takes_one_launch():
    sizes = [1, 0, 17, 8192, LONGEST, 300, 20_000]
    tensors = [torch.randn(size).to(DEVICE, FLOATS[at % 4]) for at, size in enumerate(sizes)]
    tensors[4][-1] = math.nan
    tensors += [tensors[3][::2], tensors[5].view(20, 15).T]
    ((positions, launch),) = kernel().measure_many(tensors, 2.0)
    assert positions == [0, 1, 2, 3, 4, 5, 6, 8]
    for position, row in zip(positions, arrived(launch), strict=True):
        assert_row(row, to_numpy(tensors[position]) / 2, position)


def test_a_tensor_can_be_read_only_if_another_was_not_finite():
    gpu, tensor = kernel(), torch.randn(9000).to(DEVICE)
    finite, faulty = gpu.measure(tensor, 1.0), gpu.measure(tensor.log(), 1.0)
    assert arrived(gpu.measure(tensor, 1.0, only_if=finite))[0]["count"] == 0
    assert_row(*arrived(gpu.measure(tensor, 1.0, only_if=faulty)), tensor)


def loss_of(model, step):
    return model(data(step).to(DEVICE)).square().mean()


def test_a_monitored_run_is_true_and_bit_identical_with_one_transfer_a_step(record, monkeypatch, said):
    transfers, transfer = [], measurements.Transfer
    monkeypatch.setattr(measurements, "Transfer", lambda tensors: transfers.append(tensors) or transfer(tensors))
    twin, model = mlp().to(DEVICE), mlp().to(DEVICE)
    oracle = Oracle(twin, sgd(twin, momentum=0.9)).train(2, loss_of)
    recording = record(model, optimizer := sgd(model, momentum=0.9))
    train(model, optimizer, 2, loss_of)
    oracle.assert_matches(recording.rows())
    assert_same_weights(model, twin)
    # One stretch of the kernel's buffer, and single numbers. Torch operations would give a matrix for each tensor.
    assert [sum(tensor.numel() > 1 for tensor in each) for each in transfers] == [1, 1]
    assert not said()


def test_a_nan_is_placed_in_the_code_between_two_modules_or_in_a_module(record):
    def verdict_of(between, middle, frees_output=False):
        def forward(self, x):
            x = self.a(x)
            x = x * 1 if frees_output else x  # the next tensor is likely to get its id
            return self.b(between(x))

        model = Function(forward, a=torch.nn.Linear(6, 3), b=middle).to(DEVICE)
        recording = record(model, optimizer := sgd(model), weights=False)
        train(model, optimizer, 1, loss_of)
        return str(recording.run.diagnose())

    assert "b produced the first NaN" in verdict_of(torch.neg, Function(lambda self, x: x.log()))
    assert "(its input was finite)" in verdict_of(lambda x: x, Function(lambda self, x: x.log()))
    assert "(root) produced the first NaN" in verdict_of(torch.log, torch.nn.Tanh(), frees_output=True)
    assert "(root) produced the first NaN" in verdict_of(lambda x: x.add_(torch.nan), torch.nn.Tanh())
    block = Function(lambda self, x: self.inner(x * 2), inner=torch.nn.Sequential(torch.nn.Tanh()))
    assert "(root) produced the first NaN in its own code" in verdict_of(torch.log, block)
    block.function = lambda self, x: self.inner(x.log())
    assert "b produced the first NaN in its own code" in verdict_of(torch.neg, block)
    torch.nn.init.constant_((damaged := torch.nn.Linear(3, 3)).bias, torch.nan)
    assert "b produced the first NaN from its bias" in verdict_of(torch.neg, damaged)


@pytest.mark.parametrize("walks", [3, 2], ids=["walked", "changed too often"])
def test_a_nan_in_backward_is_traced_through_the_graph_of_its_own_step(record, monkeypatch, walks):
    monkeypatch.setattr("monitor.probes.backward_origins.FREE_WALKS", walks)
    # Both take a's output, and c's gradient comes first, so the rows alone point at b.
    codes = [torch.neg, lambda x: x.exp().neg(), torch.neg, lambda x: x + (x * 0).sqrt()]
    parts = {"a": torch.nn.Linear(6, 3), "b": torch.nn.Tanh(), "c": Function(lambda self, x: codes.pop(0)(x))}
    model = Function(lambda self, x: self.b(y := self.a(x)) * self.c(y), **parts).to(DEVICE)
    recording = record(model, optimizer := sgd(model), weights=False)
    train(model, optimizer, 4, loss_of)
    verdict, is_traced = recording.run.diagnose(), walks == 3
    assert (verdict.step, verdict.name) == (3, "c" if is_traced else "b")
    assert ("in SqrtBackward0" in verdict.message) == is_traced
    assert any("another module with the same input" in each for each in verdict.evidence) != is_traced
    assert recording.run.replay()[0].message == verdict.message
    assert not [name for name in recording.run.signals()["name"].to_pylist() if "graph_shape" in name]


def test_a_nan_in_backward_is_traced_in_a_step_that_never_ends(record, monkeypatch):
    monkeypatch.setattr("monitor.probes.overdue.FEWEST_PASSES", 10)
    codes = [torch.neg]
    middle = Function(lambda self, x: codes.pop()(x) if codes else x + (x * 0).sqrt())
    model = torch.nn.Sequential(torch.nn.Linear(6, 3), middle).to(DEVICE)
    recording = record(model, optimizer := sgd(model), weights=False, gradients=False)
    train(model, optimizer, 1, loss_of)
    for turn in range(11):
        optimizer.zero_grad()
        loss_of(model, turn).backward()
    recording.mon.flush()
    assert "in SqrtBackward0" in open_run(recording.mon.output_dir).diagnose().message


@pytest.mark.parametrize("fault", ["wrong result", "failing launch"])
def test_a_kernel_that_does_not_work_is_replaced_and_reported(record, monkeypatch, said, fault):
    from monitor.kernels.cuda import Launcher, checked_launcher

    measure = Launcher.measure
    if fault == "wrong result":
        monkeypatch.setattr(on_gpu, "_checked_launcher", checked_launcher.__wrapped__)
        monkeypatch.setattr(
            Launcher, "measure", lambda self, span, eps, scale, *_: measure(self, span, eps, 1.001 * scale)
        )
    else:
        checked_launcher(DEVICE)
        monkeypatch.setattr(Launcher, "measure_list", lambda *_: 1 / 0)
    twin, model = mlp().to(DEVICE), mlp().to(DEVICE)
    oracle = Oracle(twin, sgd(twin)).train(2, loss_of)
    recording = record(model, optimizer := sgd(model))
    train(model, optimizer, 2, loss_of)
    oracle.assert_matches(recording.rows())
    (note,) = said()
    assert ("self-check gave a" if fault == "wrong result" else "ZeroDivisionError") in note
    assert "measured with torch operations" in note


def test_results_do_not_depend_on_which_program_finishes_first():
    gpu, tensor = kernel(), torch.randn(LONGEST).to(DEVICE)
    rows = [arrived(gpu.measure(tensor, 1.0)) for _ in range(EXAMPLES)]
    np.testing.assert_equal(rows, rows[:1] * EXAMPLES)


def test_the_time_of_gradients_that_a_later_pass_replaces_is_counted():
    recorder = Recorder(Config(), Notes(strict=True), 0, pytest.fail)
    earlier, rows, key = Rows(recorder), Rows(recorder), recorder.key("grad", "weight")
    for each, value in ((earlier, 1.0), (earlier, 2.0), (rows, 3.0)):
        each.measure(key, torch.full((4,), value, device=DEVICE))
    rows.supersede(earlier)
    measured = measurements.combine(rows.send())
    assert (measured.moments.count.tolist(), measured.moments.min.tolist()) == ([4], [3])
    assert measured.device_seconds[key] >= 2.99 * LAUNCH_SECONDS


def test_a_self_check_that_runs_out_of_memory_is_tried_again(monkeypatch):
    def run_out(device):
        raise torch.OutOfMemoryError

    gpu = kernel()
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(on_gpu, "_checked_launcher", run_out) or gpu.serves(DEVICE)
    assert gpu.serves(DEVICE)


def test_a_launch_from_c_that_the_self_check_could_not_try_is_never_used(monkeypatch):
    from monitor.kernels.cuda import Launcher, self_check

    put_in_the_drivers_place(monkeypatch, launcher := Launcher(DEVICE), lambda *_: 201)
    monkeypatch.setattr(self_check, "Launcher", lambda device: launcher)
    assert self_check.checked_launcher.__wrapped__(DEVICE).direct is None


@settings(max_examples=100)
@given(count=st.integers(1, 3_000_000), dtype=st.sampled_from(FLOATS + INTEGERS), data=st.data())
def test_c_launches_what_python_does(count, dtype, data):
    gpu, tensor, launches = kernel(), torch.empty(2, count, dtype=dtype, device=DEVICE), []
    tensor = data.draw(st.sampled_from([tensor, tensor.T, tensor[1], tensor[0].expand(3, count)]))
    scale = data.draw(st.sampled_from([1.0, 0.3, torch.ones((), dtype=torch.float64, device=DEVICE)]))
    assert gpu.serves(DEVICE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launcher := gpu._launcher(DEVICE), "_measure_tensor", lambda *each: launches.append(each))
        put_in_the_drivers_place(patch, launcher, launcher._measure_tensor)
        fill_the_slab()
        earlier = launcher.measure(span_of(tensor), 1e-8, 1.0)
        only_if = data.draw(st.sampled_from([None, earlier]))
        in_python = launcher.measure(span_of(tensor), 1e-8, scale, only_if)
        in_c = gpu.measure_usual(tensor, scale, only_if)
    assert in_c.slab is in_python.slab and (in_c.first, len(in_c)) == (in_python.first + 1, 1)
    assert in_c.address == in_c.slab[in_c.first].data_ptr()
    assert launches[2] == (*launches[1][:-3], in_c.address, *launches[1][-2:])


def fill_the_slab():
    from monitor.kernels.cuda.launcher import SLAB_ROWS

    on_gpu._checked_launcher(DEVICE)._workspace()[1].take(SLAB_ROWS, 1)


def test_what_c_cannot_launch_or_the_driver_refuses_goes_to_triton(monkeypatch):
    gpu, tensor = kernel(), torch.randn(100).to(DEVICE)
    assert gpu.serves(DEVICE)
    launcher = gpu._launcher(DEVICE)
    fill_the_slab()
    assert gpu.measure_usual(tensor, 1.0, None) is None
    assert_row(*arrived(gpu.measure(tensor, 1.0)), tensor)
    assert_row(*arrived(gpu.measure_usual(tensor, 1.0, None)), tensor)
    for other, scale in ((tensor[::2], 1.0), (tensor, tensor[0]), (tensor.to("meta"), 1.0)):
        assert gpu.measure_usual(other, scale, None) is None
    with launcher._workspace()[1]._taking:
        assert gpu.measure_usual(tensor, 1.0, None) is None
    put_in_the_drivers_place(monkeypatch, launcher, lambda *_: 201)
    assert_row(*arrived(gpu.measure(tensor, 1.0)), tensor)


def test_the_hooks_of_a_usual_model_launch_from_c(record, monkeypatch, said):
    fill_the_slab()
    recording = record(model := mlp().to(DEVICE), optimizer := sgd(model), weights=False, gradients=False)
    train(model, optimizer, 1, loss_of)
    monkeypatch.setattr(on_gpu._checked_launcher(DEVICE), "measure", None)
    train(model, optimizer, 1, loss_of)
    assert not said()
    assert len(recording.rows(["activation", "activation_grad"], steps=1)) == 8


@pytest.mark.parametrize("size", [(10_000, 1), (1, 10_000)], ids=["rows", "parts"])
def test_a_workspace_that_cannot_grow_stays_as_it_was(size, monkeypatch):
    from monitor.kernels.cuda.launcher import _Workspace

    def run_out(*shape):
        raise torch.OutOfMemoryError

    first, *_ = (workspace := _Workspace(DEVICE, 0)).take(1, 1)
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(workspace, "_zeros", run_out) or workspace.take(*size)
    rows, partials, tickets, scratch = workspace.take(*size)
    assert rows.address != first.address and rows.first + len(rows) <= len(rows.slab)
    assert partials + 64 * size[1] <= tickets <= partials + scratch.nbytes - 4 * size[0]
