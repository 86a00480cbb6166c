"""Pins what each private name of torch does, so that an upgrade fails here first."""

import ast
import re

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.tensorboard import SummaryWriter

from monitor import torch_private as private
from tests.harness import REPOSITORY, Function, data, mlp, sgd


def test_no_other_module_uses_a_private_name():
    allowed = {"_fields", "_moments", "_was_attached", "_get_file_writer"}
    for path in set((REPOSITORY / "monitor").rglob("*.py")) - {REPOSITORY / "monitor/torch_private.py"}:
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
    marks = [private.gradient_marks([leaf])[0]]
    for _ in range(2):
        leaf.sum().backward()
        marks += private.gradient_marks([leaf])
    assert marks[0] is None
    assert len(set(marks)) == 3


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
    assert not private.has_forward_hooks(model.a)
    assert not private.is_compiled_in_place(model.a)
    model.a.register_forward_hook(print)
    model.a.compile()
    assert private.has_forward_hooks(model.a)
    assert private.is_compiled_in_place(model.a)

    seen = []

    def hook(module, args):
        seen.append((private.keywords_of_current_call(), private.is_called_recursively(module)))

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
    seen = [private.is_in_optimizer_step()]
    sgd(mlp()).step(lambda: seen.append(private.is_in_optimizer_step()))
    assert seen == [False, True]
    scaler = torch.amp.GradScaler("cpu", init_scale=8)
    scaler.scale(torch.ones(()))
    assert private.current_loss_scale(scaler) == 8
    jagged = torch.nested.nested_tensor([data(0), data(1)], layout=torch.jagged)
    assert torch.equal(private.jagged_values(jagged), jagged.values())
    with SummaryWriter("events") as writer:
        assert private.file_writer_of(writer) is writer.file_writer
