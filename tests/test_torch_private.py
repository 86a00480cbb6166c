"""Pins what each private name of torch does, so that an upgrade fails here first."""

import ast
import gc
import re
import sys
import threading

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.tensorboard import SummaryWriter

from monitor import torch_private as private
from monitor.torch_private import dispatch, distributed, fakes, fsdp, graphs, modes, stacks, storages
from tests.harness import REPOSITORY, Function, data, mlp, sgd
from tests.ranks import on_ranks


def test_no_other_module_uses_a_private_name():
    allowed = {"_asdict", "_fields", "_replace", "_moments", "_was_attached", "_go_on_with", "_get_file_writer"}
    allowed |= {"_is_about_to_step", "_make_way", "_excuse_lack_of_memory", "_trainer_settings"}
    homes = {*REPOSITORY.glob("monitor/torch_private/*.py"), REPOSITORY / "monitor/integrations/mindspore/private.py"}
    for path in set((REPOSITORY / "monitor").rglob("*.py")) - homes:
        source = path.read_text()
        own = set(re.findall(r"(?:def |self\.|^    )(_\w+)", source, re.MULTILINE))
        used = {node.attr for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute)}
        assert {name for name in used if re.match(r"_[^_]", name)} <= own | allowed, path


def test_graph_tasks_and_custom_functions_tell_the_passes_of_a_checkpoint_apart():
    seen = []

    def block(x):
        seen.append((private.graph_task_id(), private.is_in_custom_function()))
        y = x * 2
        if y.requires_grad:
            y.register_hook(lambda grad: seen.append(private.graph_task_id()))
        return y

    checkpoint(block, data(0).requires_grad_(), use_reentrant=True).sum().backward()
    first, (outer_task, _), inner_task = seen
    assert first == (-1, True)
    assert 0 <= outer_task < inner_task
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            assert not private.is_in_custom_function()


def test_node_numbers_views_and_versions():
    leaf = nn.Parameter(data(0))
    number = private.next_node_number()
    base = leaf * 2
    view = base.view(-1)
    assert private.node_number(base.grad_fn) == number
    assert private.view_base(view) is base
    view.relu_()
    assert private.version(base) == 1
    marks = [private.write_mark(leaf.grad)]
    for _ in range(2):
        leaf.sum().backward()
        marks.append(private.write_mark(leaf.grad))
    assert marks[0] is None
    assert len(set(marks)) == 3


def test_batched_gradients_are_recognised():
    seen, inputs = [], data(0).requires_grad_()
    (outputs := inputs.sum(1)).register_hook(lambda gradient: seen.append(private.is_batched(gradient)))
    torch.autograd.grad(outputs, inputs, torch.ones(5), retain_graph=True)
    torch.autograd.grad(outputs, inputs, torch.eye(5), is_grads_batched=True)
    assert seen == [False, True]


def test_transforms_are_recognised():
    seen = []
    torch.vmap(lambda x: seen.append((private.is_in_function_transform(), private.is_transformed(x))) or x)(data(0))
    assert seen == [(True, True)]
    assert (private.is_in_function_transform(), private.is_transformed(data(0))) == (False, False)


def test_unobserved_operations_reach_no_mode():
    class Counting(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.count += 1
            return function(*args, **kwargs or {})

    tensor = data(0).requires_grad_()
    with Counting() as mode:
        with private.unobserved():
            assert not tensor.sum().requires_grad
        tensor.sum()
    assert mode.count == 1


def test_module_internals():
    model = Function(lambda self, depth, **_: depth and self(depth - 1, key=depth), a=nn.Linear(1, 1))
    model.b = model.a
    assert list(private.own_children(model)) == ["a", "b"]
    assert list(private.own_parameters(model.a)) == ["weight", "bias"]
    assert private.own_children(torch.compile(model.a))[private.COMPILED_CHILD] is model.a
    assert not private.forward_hooks(model.a)
    assert not private.is_compiled_in_place(model.a)
    model.a.register_forward_hook(print)
    model.a.compile()
    assert private.forward_hooks(model.a)
    assert private.is_compiled_in_place(model.a)

    seen = []

    def hook(module, args):
        seen.append((stacks.keywords_of_current_call(), stacks.is_called_recursively(module)))

    with nn.modules.module.register_module_forward_pre_hook(hook):
        model(1)
        assert nn.modules.module._has_any_global_hook()
        with private.hide_global_hooks(hook):
            assert not nn.modules.module._has_any_global_hook()
    assert seen == [({}, False), ({"key": 1}, True)]


def test_the_wrapped_functions_are_the_ones_that_torch_calls():
    calls = []

    def wrap(function):
        return lambda *args, **kwargs: calls.append(kwargs.get("accumulate_grad")) or function(*args, **kwargs)

    model = mlp()
    with private.wrap_backward_engine(wrap), private.wrap_gradient_clipping(wrap):
        model(data(0)).sum().backward()
        torch.autograd.grad(model(data(0)).sum(), model[0].bias)
        nn.utils.clip_grad_norm_(model.parameters(), 1)
    assert calls == [True, False, None]


def test_optimizer_scaler_nested_and_writer_internals():
    seen = [stacks.is_in_optimizer_step()]
    sgd(mlp()).step(lambda: seen.append(stacks.is_in_optimizer_step()))
    assert seen == [False, True]
    scaler = torch.amp.GradScaler("cpu", init_scale=8)
    scaler.scale(torch.ones(()))
    assert private.current_loss_scale(scaler) == 8
    jagged = torch.nested.nested_tensor([data(0), data(1)], layout=torch.jagged)
    assert torch.equal(private.jagged_values(jagged), jagged.values())
    with SummaryWriter("events") as writer:
        assert private.file_writer_of(writer) is writer.file_writer


def test_the_running_node_its_callbacks_and_its_frames():
    seen, model = [], Function(lambda self, x: seen.append(stacks.is_in_module_call()) or x * 2)
    output = model(data(0).requires_grad_())

    def hook(grad):
        seen.extend([private.current_node() is output.grad_fn, stacks.is_backward_engine(sys._getframe(1))])
        private.after_backward_nodes(lambda: seen.append(private.current_node()))

    output.register_hook(hook)
    output.sum().backward()
    assert seen == [True, True, True, None]
    assert not stacks.is_in_module_call()
    assert stacks.top_frame_of(threading.get_ident()).f_back is sys._getframe()


@pytest.mark.parametrize("was_enabled", [True, False])
def test_no_collection_starts_while_the_threads_frames_are_listed(was_enabled):
    """Each thread's frame object is made in that call. A finalizer that then needs the interpreter's lock hangs."""
    done, is_listing, collections = threading.Event(), [False], []
    threads = [threading.Thread(target=done.wait) for _ in range(20)]
    for thread in threads:
        thread.start()

    def follow(frame, event, function):
        if function is sys._current_frames:
            is_listing[0] = event == "c_call"

    gc.callbacks.append(lambda *_: collections.append(is_listing[0]))
    thresholds = gc.get_threshold()
    try:
        gc.enable() if was_enabled else gc.disable()
        gc.set_threshold(1)
        sys.setprofile(follow)
        frame = stacks.top_frame_of(threads[0].ident)
        is_enabled = gc.isenabled()
    finally:
        sys.setprofile(None)
        gc.set_threshold(*thresholds)
        gc.callbacks.pop()
        gc.enable()
        done.set()
    assert frame is not None
    assert is_enabled == was_enabled
    assert sys.version_info >= (3, 12) or not any(collections)


def test_an_intercepted_operator_still_runs_and_a_missing_one_is_passed_over():
    library, calls = torch.library.Library("trainermon_test", "DEF"), []
    library.define("double(Tensor x) -> Tensor")
    library.impl("double", lambda x: 2 * x, "CPU")

    def make_kernel(schema, run, below):
        return lambda keys, x: calls.append(schema.arguments[0].name) or run(below(keys), x)

    with (
        dispatch.intercepted("trainermon_test::double", make_kernel),
        dispatch.intercepted("c10d::nothing", make_kernel),
    ):
        assert torch.ops.trainermon_test.double(torch.ones(())) == 2
    torch.ops.trainermon_test.double(torch.ones(()))
    assert calls == ["x"]


def pin_distributed_internals(rank):
    from torch.distributed._functional_collectives import all_reduce

    from tests import strategies

    assert distributed.default_store().compare_set("key", "", str(rank)) in (b"0", b"1")
    assert hasattr(distributed.pipeline_stage_class(), "perform_reduce_grad")
    result = all_reduce(torch.ones(2), "sum", torch.distributed.group.WORLD)
    assert private.as_awaited(result)[1] is False
    assert (result + 0).tolist() == private.as_awaited(result)[0].tolist() == [2, 2]
    assert private.as_awaited(result)[1] is True

    model = strategies.fsdp2(dp=2).model
    part = fsdp.fully_sharded_parts(model)[0]
    assert (part.sharded is model.stem.weight, part.places, part.gathered) == (True, [(model.stem, "weight")], None)
    local, mesh, placements = private.as_distributed(part.sharded)
    assert (local.shape, mesh.ndim, placements[0].is_shard(0), part.data_parallel_dimensions) == ((3, 5), 1, True, 1)

    # The root holds the stem's 30 and 6 values and the head's 6 and 1, padded to 2 shards of 22.
    parts = list(fsdp.flat_parts(strategies.fsdp1().model))
    assert [(each.in_whole.start, each.shard_size) for each in parts] == [(0, 22), (30, 22), (36, 22), (42, 22)]
    assert [each.in_shard for each in parts[:2]] == [[slice(0, 22), None], [slice(0, 8), slice(8, 14)]][rank]


def test_distributed_internals():
    on_ranks(2, pin_distributed_internals)


def test_a_reusable_hook_hears_each_graph_once_and_leaves_the_tensor_alone():
    seen = []
    attach, _ = private.reusable_hook(lambda gradient: seen.append(gradient.item()))
    for factor in (2.0, 3.0):
        output = torch.ones((), requires_grad=True) + 1
        attach(output.grad_fn)
        assert output._backward_hooks is None
        (output * factor).backward()
    assert seen == [2, 3]


def test_what_is_never_compiled_runs_as_python_with_all_that_it_calls():
    seen = []

    def inner(x):
        seen.append(torch.compiler.is_compiling())
        return x + 1

    @private.never_compiled
    def hook(x):
        return inner(x)

    assert torch.compile(lambda x: hook(x * 2), backend="eager")(torch.ones(())) == 3
    assert seen == [False]


def test_a_mode_is_placed_under_the_others_and_compiled_calls_are_heard_of_once_each_way():
    class Named(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            heard.append(self)
            return function(*args, **kwargs or {})

    heard, ours, theirs = [], Named(), Named()
    with theirs:
        assert not modes.place(ours, True)
        torch.ones(1)
    assert modes.place(ours, False) and heard == [theirs, ours]

    heard, compiled = [], torch.compile(lambda x: torch.compiler.disable(torch.sin)(x) + 1, backend="eager")
    with modes.around_compiled_calls(lambda: heard.append("in") or "out", heard.append):
        compiled(data(0)), compiled(data(0))
    assert heard == ["in", "out"] * 2
    add = torch.ops.aten.add_.Tensor
    assert (modes.qualified_name(add), modes.written_positions(add)) == (("aten", "add_"), [(0, "self")])
    assert modes.named_arguments(add, (1, 2), {}) == {"self": 1, "other": 2, "alpha": 1}


def test_fake_tensors_know_their_memory_and_refuse_to_give_values():
    maker = fakes.Fakes()
    fake = maker.wrap(torch.empty(4, 6, device="meta"))
    product = maker.run(torch.ops.aten.mm.default, (fake, fake.T), {})
    assert (product.shape, product.device.type, product.untyped_storage().nbytes()) == ((4, 4), "cpu", 64)
    assert storages.storage_id(fake.T) == fakes.id_of_storage(fake.untyped_storage()) != storages.storage_id(product)
    with pytest.raises(fakes.NEEDS_VALUES):
        maker.run(torch.ops.aten.nonzero.default, (fake,), {})
    assert modes.written_positions(torch.ops.aten.add.out) == [(3, "out")]
    assert not storages.has_storage(torch.eye(2).to_sparse())


def test_a_fake_group_has_any_size_and_leaves_none_behind():
    with fakes.fake_process_group(512):
        assert (torch.distributed.get_rank(), torch.distributed.get_world_size()) == (0, 512)
    assert not torch.distributed.is_initialized()


def test_a_graph_shows_what_it_keeps_until_backward():
    leaf = data(0).requires_grad_()
    output = (inner := leaf.exp()).sin()
    saved = graphs.saved_tensors([output])
    assert [each.data_ptr() for each in saved[private.node_number(output.grad_fn)]] == [inner.data_ptr()]
    output.sum().backward()
    assert not graphs.saved_tensors([output])
