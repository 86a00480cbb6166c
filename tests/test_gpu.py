"""Training on a CUDA device: `make test-gpu`."""

import copy
import gc
import math
import subprocess
import time

import pytest
import torch
from torch.profiler import profile

from monitor import TrainerMon, open_run
from monitor.demo import gpt
from monitor.kernels import Kernels
from tests.harness import Function, assert_same_weights, data, mlp, run_python, script, sgd, train, wait_for
from tests.oracle import Oracle, assert_row
from tests.test_checksum import by_definition
from tests.test_triton_kernel import arrived

pytestmark = pytest.mark.gpu


SHAPE = gpt.Shape(layers=2, width=64, heads=2, context=128, batch=4)


def loss_of(model, step):
    return model(data(step).cuda()).square().mean()


def keep_busy(seconds):
    """Of the device's time, at 1 to 2 GHz."""
    torch.cuda._sleep(int(2e9 * seconds))


@pytest.fixture(autouse=True)
def no_fallback(caplog):
    """Any error in a launch, a forbidden wait included, only moves the device to torch operations."""
    yield
    assert not [each for each in caplog.get_records("call") if "Triton kernel does not work" in each.getMessage()]


@pytest.fixture
def nccl(tmp_path):
    torch.distributed.init_process_group("nccl", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("kernel", ["auto", "torch"])
def test_on_cuda_statistics_are_true_and_training_is_bit_identical(record, kernel, said):
    twin, model = mlp().cuda(), mlp().cuda()
    oracle = Oracle(twin, sgd(twin, momentum=0.9), inputs=True).train(3, loss_of)
    recording = record(model, optimizer := sgd(model, momentum=0.9), inputs=True, kernel=kernel)
    train(model, optimizer, 3, loss_of)
    oracle.assert_matches(recording.rows())
    assert_same_weights(model, twin)
    assert not said()


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
def test_a_gpt_is_true_and_bit_identical(record, dtype, said):
    def gpt_loss(model, step):
        # The fused attention kernels add up their gradients in no fixed order.
        math_only = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
        with torch.autocast("cuda", dtype, enabled=dtype is not None), math_only:
            return gpt.loss_of(model, next(gpt.batches(SHAPE, seed=step)).cuda())

    twin, plain, model = (gpt.build(SHAPE)[0].cuda() for _ in range(3))
    oracle = Oracle(twin, torch.optim.AdamW(twin.parameters(), fused=True)).train(3, gpt_loss)
    train(plain, torch.optim.AdamW(plain.parameters(), fused=True), 3, gpt_loss)
    recording = record(model, optimizer := torch.optim.AdamW(model.parameters(), fused=True), weights={"sample": 10**6})
    train(model, optimizer, 3, gpt_loss)
    oracle.assert_matches(recording.rows())
    assert_same_weights(model, plain)
    assert not said()


@pytest.mark.parametrize("preset", ["default", "full"])
def test_on_cuda_a_step_never_waits_for_the_device(record, preset):
    model, batch, scaler = mlp().cuda(), data(0).cuda(), torch.amp.GradScaler("cuda")
    recording = record(model, optimizer := torch.optim.AdamW(model.parameters(), fused=True), preset=preset)
    try:
        for _ in range(3):
            scaler.scale(loss := model(batch).square().mean()).backward()
            recording.mon.log(x=loss)
            scaler.step(optimizer)
            scaler.update()
            torch.cuda.set_sync_debug_mode("error")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert recording.steps("grad") == [0, 1, 2]


def test_whole_steps_are_queued_while_the_device_is_still_busy_and_earlier_ones_get_written(record):
    """torch's sync check does not see a wait inside Triton or the driver. This does."""
    model, batch = mlp().cuda(), data(0).cuda()
    recording = record(model, optimizer := torch.optim.AdamW(model.parameters(), fused=True))

    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    step(), step()
    recording.mon.flush()
    step()
    keep_busy(6)
    (awake := torch.cuda.Event()).record()
    step(), step()
    wait_for(lambda: len(open_run(recording.mon.output_dir).stats("grad", steps=2)))
    assert not awake.query()
    assert recording.steps("grad") == [0, 1, 2, 3, 4]


def test_a_list_of_parameters_takes_one_launch_and_a_step_one_copy_to_the_host(record):
    model = gpt.build(SHAPE)[0].cuda()
    optimizer, batch = torch.optim.AdamW(model.parameters(), fused=True), next(gpt.batches(SHAPE)).cuda()
    record(model, optimizer)
    gpt.train_step(model, optimizer, batch)
    with profile() as profiler:
        gpt.train_step(model, optimizer, batch)
        torch.cuda.synchronize()
    names = [event.name for event in profiler.events() if event.device_type.name == "CUDA"]
    # Gradients before and after clipping, updates, weights and state.
    assert names.count("measure_list") == 5
    assert [name for name in names if "DtoH" in name] == ["Memcpy DtoH (Device -> Pinned)"]


@pytest.mark.parametrize("level", ["ops", "aten"])
def test_a_trace_is_true_bit_identical_and_never_waits_for_the_device(record, level):
    twin, model, batch = mlp().cuda(), mlp().cuda(), data(0).cuda()
    train(twin, sgd(twin), 1, loss_of)
    trace = {"steps": 0, "level": level, "mode": "tensors", "stability": True}
    recording = record(model, optimizer := sgd(model), trace=trace)
    torch.cuda.set_sync_debug_mode("error")
    try:
        (output := model(batch)).square().mean().backward()
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_weights(model, twin)
    calls = recording.run.traced_calls()
    (seen,) = calls.calls[0].outputs
    assert seen.checksum == by_definition(output.detach().cpu())
    assert calls.values(seen).tolist() == output.tolist()
    assert any(call.module == "0" and call.phase == "backward" and call.outputs for call in calls.calls)


def test_new_shapes_and_dtypes_compile_nothing(monkeypatch):
    import triton

    gpu = Kernels(1e-8, say=pytest.fail).gpu
    assert gpu.serves(torch.device("cuda", 0))
    monkeypatch.setattr(triton.JITFunction, "run", None)
    monkeypatch.setattr(triton, "compile", None)
    for size, dtype in ((1, torch.int8), (16, torch.float16), (12_345, torch.float32), (1 << 22, torch.bfloat16)):
        assert arrived(gpu.measure(torch.ones(size, dtype=dtype, device="cuda"), 1.0))[0]["count"] == size


def test_a_tensor_of_more_than_two_billion_elements():
    count, gpu = 2**32 + 12_345, Kernels(1e-8, say=pytest.fail).gpu
    if torch.cuda.mem_get_info()[0] < 3 * count:
        pytest.skip("needs 12 GiB on the GPU")
    tensor = torch.ones(count, dtype=torch.bfloat16, device="cuda")
    tensor[2**31 :], tensor[2**32 - 9], tensor[-1] = 3, math.nan, -5
    mean = (2**31 + 3 * (count - 2**31 - 2) - 5) / (count - 1)
    for launch in (gpu.measure(tensor, 1.0), gpu.measure_many([tensor], 1.0)[0][1]):
        (row,) = arrived(launch)
        assert [row[name] for name in ("count", "nans", "min", "max")] == [count, 1, -5, 3]
        assert (row["mean"], row["std"]) == pytest.approx((mean, 1), rel=1e-5)
    assert_row(*arrived(gpu.measure(tensor[:: 2**20], 1.0)), tensor[:: 2**20])


def test_a_tensor_is_read_on_the_stream_that_makes_it_and_training_waits_for_no_other(record):
    model, side = mlp().cuda(), torch.cuda.Stream()
    recording = record(model, optimizer := sgd(model))
    with torch.cuda.stream(side):
        recording.mon.watch("late", late := torch.zeros(100_000, device="cuda").add_(1))
    train(model, optimizer, 2, loss_of)
    with torch.cuda.stream(side):
        keep_busy(1)
        recording.mon.watch("late", late.add_(1))
    train(model, optimizer, 2, loss_of)
    assert not side.query()
    assert [row["mean"] for row in recording.rows("watched").values()] == [1, 2]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_model_on_two_devices(record):
    def build():
        first, second = mlp().to("cuda:0"), torch.nn.Linear(3, 3).to("cuda:1")
        return Function(lambda self, x: self.second(self.first(x).to("cuda:1")), first=first, second=second)

    twin, model = build(), build()
    oracle = Oracle(twin, sgd(twin)).train(2, loss_of)
    recording = record(model, optimizer := sgd(model))
    train(model, optimizer, 2, loss_of)
    oracle.assert_matches(recording.rows())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_one_scaler_serves_losses_and_features_on_two_devices(record):
    model = Function(lambda self, x: (self.a(x), self.b(x.to("cuda:1"))), a=mlp().cuda(), b=mlp(1).to("cuda:1"))
    recording, scaler = record(model, optimizer := sgd(model), preset="full"), torch.amp.GradScaler()
    for loss in (losses := [output.square().mean() for output in model(data(0).cuda())]):
        scaler.scale(loss).backward()
    scaler.step(optimizer)
    assert recording.scalar("overview/loss") == pytest.approx({0: sum(loss.item() for loss in losses)})


def test_a_model_on_the_gpu_and_the_cpu(record):
    def build():
        return Function(lambda self, x: self.b(self.a(x).cpu()), a=mlp().cuda(), b=torch.nn.Linear(3, 3))

    twin, model = build(), build()
    oracle = Oracle(twin, sgd(twin)).train(2, loss_of)
    recording = record(model, optimizer := sgd(model))
    train(model, optimizer, 2, loss_of)
    oracle.assert_matches(recording.rows())


@pytest.mark.parametrize("is_whole_step", [False, True])
def test_nothing_of_the_monitor_is_captured_in_a_cuda_graph(record, said, is_whole_step):
    def run(model, attach):
        optimizer, batch, graph, side = sgd(model), data(0).cuda(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
        recording = attach(model, optimizer)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            train(model, optimizer, 3, loss_of)
        torch.cuda.current_stream().wait_stream(side)
        optimizer.zero_grad()
        with torch.cuda.graph(graph):
            model(batch).square().mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            time.sleep(1.5)  # the writer thread wakes within a second, and asks about the last steps
            is_whole_step and optimizer.step()
        torch.cuda.synchronize()
        with profile() as profiler:
            graph.replay()
            torch.cuda.synchronize()
        for _ in range(2):
            graph.replay()
            is_whole_step or optimizer.step()
        return recording, sorted(event.name for event in profiler.events() if event.device_type.name == "CUDA")

    twin, model = mlp().cuda(), mlp().cuda()
    (_, plain), (recording, monitored) = run(twin, lambda *_: None), run(model, record)
    assert monitored == plain != []
    assert_same_weights(model, twin)
    assert recording.steps("grad") == list(range(3 if is_whole_step else 5))
    assert ["inside a CUDA graph is not recorded" in note for note in said()] == [True]


def test_phases_are_timed_by_the_device(record):
    def forward(self, x):
        keep_busy(0.1)
        (y := self.fc(x)).register_hook(lambda grad: keep_busy(0.2))
        return y

    model, batch = Function(forward, fc=mlp()).cuda(), data(0).cuda()
    recording = record(model, optimizer := sgd(model))
    for step in range(4):
        if step == 2:
            torch.cuda.synchronize()
            started = time.perf_counter()
        model(batch).sum().backward()
        optimizer.step()
    torch.cuda.synchronize()
    seconds = (time.perf_counter() - started) / 2
    for phase, share in {"data_wait": 0, "forward": 1 / 3, "backward": 2 / 3, "optimizer": 0, "step": 1}.items():
        assert recording.scalar(f"overview/{phase}_seconds")[3] == pytest.approx(share * seconds, abs=0.1 * seconds)


def test_the_gpus_own_figures(record, said):
    recording = record(model := mlp().cuda(), optimizer := sgd(model))
    torch.empty(1 << 28, dtype=torch.uint8, device="cuda")
    train(model, optimizer, 1, loss_of)
    scalars = recording.run.scalars("system/device_*").to_pylist()
    figures = {row["name"].removeprefix("system/device_"): row["value"] for row in scalars}
    uuid = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    query = ["nvidia-smi", f"--id={uuid}", "--query-gpu=temperature.gpu,power.limit", "--format=csv,noheader,nounits"]
    celsius, limit = map(float, subprocess.run(query, capture_output=True, text=True, check=True).stdout.split(","))
    assert figures["bytes"] == pytest.approx(torch.cuda.memory_allocated(), abs=1 << 21)
    assert figures["reserved_bytes"] >= 1 << 28 <= figures["peak_bytes"]
    assert figures["temperature_celsius"] == pytest.approx(celsius, abs=15)
    assert 5 < figures["power_watts"] < 1.5 * limit and 100 < figures["clock_mhz"] < 4000
    assert 0 <= figures["utilization_percent"] <= 100 and {figures["throttled"], figures["power_capped"]} <= {0, 1}
    assert not said()


def test_under_fsdp2_on_nccl_parameters_are_true_and_bit_identical(record, nccl):
    from torch.distributed.fsdp import fully_shard

    twin = mlp().cuda()
    model = copy.deepcopy(twin)
    for module in (model[0], model[2], model):
        fully_shard(module)
    oracle = Oracle(twin, sgd(twin, momentum=0.9)).train(3, loss_of)
    recording = record(model, optimizer := sgd(model, momentum=0.9))
    train(model, optimizer, 3, loss_of)
    oracle.assert_matches(recording.rows(), kinds={"activation", "grad", "weight", "state"})
    assert all(torch.equal(a.full_tensor(), b) for a, b in zip(model.parameters(), twin.parameters(), strict=True))


def test_reduce_overhead_takes_a_graph_with_a_collective(record, nccl):
    from torch.distributed._functional_collectives import all_reduce

    def forward(self, x):
        return self.fc(all_reduce(x * 2, "sum", torch.distributed.group.WORLD) + 1)

    model = Function(forward, fc=mlp()).cuda()
    recording = record(model, optimizer := sgd(model))
    train(torch.compile(model, mode="reduce-overhead", fullgraph=True), optimizer, 4, loss_of)
    assert recording.steps("grad") == [0, 1, 2, 3]


def test_a_loader_can_fork_and_collect_garbage_before_and_after_a_monitor(record):
    def collect(batch):
        return gc.collect()

    model = mlp().cuda()
    loader = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=collect, multiprocessing_context="fork")
    TrainerMon(output_dir="run", strict=True).monitor(model, optimizer := sgd(model))
    assert len(list(loader)) == 1
    train(model, optimizer, 2, loss_of)
    record(model, optimizer).mon.close()
    assert len(list(loader)) == 1


def test_an_async_result_is_read_after_nccls_stream_has_filled_it(record, nccl):
    recording = record(model := mlp().cuda(), optimizer := sgd(model))
    gathered, source = torch.zeros(1 << 20, device="cuda"), torch.ones(1 << 20, device="cuda")
    torch.distributed.all_reduce(source)
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        keep_busy(0.5)
        handle = torch.distributed.all_gather_into_tensor(gathered, source.add_(6), async_op=True)
    handle.wait()
    train(model, optimizer, 1, loss_of)
    assert [row["mean"] for row in recording.rows("comm").values()] == [1, 7]


def test_on_nccl_collectives_are_measured_and_placed_also_from_the_devices_backward_thread(record, nccl):
    model = torch.nn.parallel.DistributedDataParallel(mlp().cuda())
    recording = record(model, optimizer := sgd(model))
    torch.distributed.all_reduce(tensor := data(0).cuda())
    train(model, optimizer, 1, lambda model, step: model(tensor).square().mean())
    calls = recording.run.collectives("all_reduce").to_pylist()
    assert [(call["phase"], call["observed"]) for call in calls] == [("", True), ("backward", True)]
    assert "harness.py[" in calls[1]["site"]
    by_hand, bucket = recording.rows("comm", name="all_reduce/*").values()
    assert_row(by_hand, tensor)
    assert_row(bucket, torch.cat([each.grad.flatten() for each in model.parameters()]))


@pytest.mark.parametrize("ending", ["", "mon.close()"])
def test_a_device_side_assert_ends_the_script_as_it_does_without_the_monitor(ending):
    code = f"""
        import torch
        from monitor import TrainerMon
        model = torch.nn.Embedding(8, 4).cuda()
        mon = TrainerMon(output_dir="run").monitor(model, optimizer := torch.optim.AdamW(model.parameters()))
        try:
            for index in range(9):
                optimizer.zero_grad()
                model(torch.tensor([index], device="cuda")).sum().backward()
                optimizer.step()
                index == 3 and mon.flush()
            torch.cuda.synchronize()
        finally:
            {ending}
            print("cleaned up")
    """
    result = run_python(code, check=False)
    assert (result.returncode, result.stdout.splitlines()[-1]) == (1, "cleaned up")
    assert "device-side assert" in result.stderr and open_run("run").last_step() >= 3


def test_a_real_lack_of_memory_is_placed():
    body = """
        model.cuda()
        batches = (batch.cuda() for batch in batches)
        TrainerMon(output_dir="run").monitor(model, optimizer)
        step(), step()
        model.blocks[1].up.register_forward_pre_hook(lambda _, args: args[0].new_empty(1 << 38))
        step()
    """
    assert "OutOfMemoryError" in run_python(script(body), check=False).stderr
    verdict = open_run("run").diagnose()
    assert (verdict.rule, verdict.step, verdict.name) == ("out_of_memory", 2, "blocks.1.up")
    assert "1 TiB" in verdict.message


def test_a_leak_on_the_device_is_named(record):
    recording, kept = record(model := mlp().cuda(), optimizer := sgd(model, 0.001)), []

    def leaking(model, step):
        kept.append(torch.empty(1 << 20, device="cuda"))
        return loss_of(model, step)

    train(model, optimizer, 220, leaking)
    assert [(alert.rule, alert.name) for alert in recording.run.alerts()] == [("memory_leak", "system/device_bytes")]
