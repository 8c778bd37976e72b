"""Fails first, and by name, when a private PyTorch API that capture relies on moves."""

import collections
import contextlib
import functools

import pytest
import torch
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F
from torch.optim.radam import radam

from trainhlo.artifact.tree import registered_types
from trainhlo.aten import per_thread, torch_private
from trainhlo.capture import patches

aten = torch.ops.aten


def test_fakes_keep_geometry_and_views_share_storage():
    mode, real = torch_private.FakeTensorMode(), torch.zeros(4, 6)[1:].t()
    fake = torch_private.fake_strided(mode, real)
    assert (fake.shape, fake.stride(), fake.storage_offset()) == (real.shape, real.stride(), 6)
    assert torch_private.fake_device(fake) == real.device
    other = torch_private.fake_contiguous(mode, (2,), torch.bool, "cpu")
    assert torch_private.storage_id(fake[0]) == torch_private.storage_id(fake) != torch_private.storage_id(other)
    with pytest.raises(torch_private.DynamicOutputShapeException):
        other.nonzero()


def test_other_holders_of_a_tensors_memory_are_seen():
    weight = torch.nn.Parameter(torch.ones(3))
    assert not torch_private.has_other_holders(weight)
    for hold in (torch.Tensor.detach, lambda x: x.detach().numpy(), torch.square):
        held = hold(weight)
        assert torch_private.has_other_holders(weight)
        del held
        assert not torch_private.has_other_holders(weight)
    writes = torch_private.write_count(weight)
    weight.detach().zero_()
    assert torch_private.write_count(weight) == writes + 1


def test_a_tensor_without_memory_raises_our_message():
    tensor = torch_private.without_memory(torch.ones(2, 3).t(), torch.device("cpu"), "it is elsewhere")
    assert (tensor.stride(), tensor.untyped_storage().nbytes()) == ((1, 3), 0)
    with pytest.raises(RuntimeError, match="it is elsewhere"):
        tensor + 1


def test_global_hooks_and_a_schedulers_mark_are_found():
    with torch.nn.modules.module.register_module_forward_hook(print) as handle:
        assert torch_private.global_hooks() == [handle.id]
    optimizer = torch.optim.SGD([torch.ones(1)])
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.step()
    assert getattr(optimizer, torch_private.HAS_STEPPED)


def test_modes_can_be_paused_and_python_functions_entered():
    seen = []

    class Ops(torch_private.PlainDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    class Functions(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    x = torch.ones(2)
    with Ops(), Functions():
        with torch_private.without_modes():
            x.sin()
        torch_private.past_torch_function(F.relu)(x)
    assert seen == [torch.relu, aten.relu.default]


def test_schemas_and_composite_kernels():
    assert [argument.name for argument in torch_private.schema(aten.mm.default).arguments] == ["self", "mat2"]
    assert torch_private.composite_kernel(aten.square.default)(torch.tensor(3.0)) == 9
    assert torch_private.composite_kernel(aten.mm.default) is None


def test_a_backward_node_has_its_forwards_number():
    x, seen = torch.ones((), requires_grad=True), []
    y = x.sin()
    number = torch_private.newest_autograd_node()
    y.grad_fn.register_prehook(lambda _: seen.append(torch_private.running_autograd_node()))
    y.backward()
    assert seen == [number] and torch_private.running_autograd_node() is None


def test_unwrapping_hooks_and_module_stores():
    x, layer, seen = torch.ones(()), torch.nn.BatchNorm1d(1), []
    torch.func.grad(lambda wrapped: seen.append(torch_private.unwrapped(wrapped)) or wrapped)(x)
    assert seen[0] is x
    layer.weight.register_hook(abs)
    assert list(torch_private.gradient_hooks(layer.weight)["hooks"].values()) == [abs]
    assert [len(store) for store in torch_private.module_stores(layer)] == [2, 3, 0]


def test_radam_is_traced_with_its_parameters_on_a_gpu_and_its_step_counts_on_the_host(monkeypatch):
    for module, name in torch_private.branching_updates():
        monkeypatch.setattr(module, name, functools.partial(patches._as_if_compiled, getattr(module, name)))
    mode = torch_private.FakeTensorMode()
    tensors = [[torch_private.fake_contiguous(mode, (2,), torch.float32, "meta")] for _ in range(4)]
    count = torch_private.fake_contiguous(mode, (), torch.float32, "cpu")
    settings = {"beta1": 0.9, "beta2": 0.99, "lr": 0.1, "weight_decay": 0, "eps": 1e-8}
    with mode:
        radam(*tensors, [count], foreach=False, capturable=True, **settings)
    assert tensors[0][0]._version == 1
    assert not torch.compiler.is_compiling()


def test_a_distributions_validation_can_be_switched():
    torch.distributions.Distribution.set_default_validate_args(True)
    normal = torch.distributions.Normal(0.0, 1.0, validate_args=False)
    assert torch_private.set_validation(normal, None) and not torch_private.asks_for_validation(normal)
    assert torch_private.set_validation(normal, True) and torch_private.asks_for_validation(normal)
    seen = []
    setattr(normal, torch_private.SAMPLE_VALIDATOR, seen.append)
    normal.log_prob(torch.ones(()))
    assert seen == [1]


def test_vmap_can_be_looked_through():
    shapes = []
    torch.vmap(torch.func.grad(lambda x: shapes.append(torch_private.innermost(x).shape) or x.sum()))(torch.ones(4, 2))
    assert shapes == [(4, 2)]


def test_hooks_subclasses_and_zero_tangents_are_seen():
    with torch.autograd.graph.saved_tensors_hooks(abs, abs):
        assert torch_private.has_hooks_on_ops()
    with torch.device("cpu"):
        assert torch_private.has_hooks_on_ops()
    with torch._C.DisableTorchFunctionSubclass():
        assert not torch_private.have_subclasses_a_say()
    assert torch_private.have_subclasses_a_say()
    assert not torch_private.has_hooks_on_ops() and not torch_private.is_zero_tangent(torch.zeros(2))
    assert torch_private.is_zero_tangent(aten._efficientzerotensor([2]))


def test_switches_exist():
    assert all(hasattr(holder, name) for holder, name, _ in torch_private.file_writers())
    assert all(hasattr(holder, name) for holder, name, _ in torch_private.as_if_unwatched(print))
    was_enabled = torch.backends.mkldnn.enabled
    torch_private.set_flag(torch.backends.mkldnn, "enabled", not was_enabled)
    try:
        assert torch.backends.mkldnn.enabled != was_enabled
    finally:
        torch_private.set_flag(torch.backends.mkldnn, "enabled", was_enabled)


def test_decompositions_and_list_ops():
    assert torch_private.decomposition(aten.hardswish.default)(torch.tensor(4.0)) == 4
    assert torch_private.decomposition(aten.mm.default) is None
    methods = torch_private.foreach_methods()
    assert methods[torch._foreach_add_] == methods[aten._foreach_add_] == "add_"


def test_a_compiled_function_runs_as_written():
    graphs = []
    compiled = torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph)
    with torch_private.without_torch_compile():
        assert compiled(torch.ones(())) == 2
    assert not graphs


def test_the_pytree_registry_is_where_the_tree_walker_looks():
    entry = registered_types()[collections.deque]
    children, context = entry.flatten_fn(collections.deque([1, 2]))
    assert entry.unflatten_fn(children, context) == collections.deque([1, 2])
    assert len(entry.flatten_with_keys_fn(collections.deque([1, 2]))[0]) == 2


def test_a_fake_tensor_becomes_a_real_one_of_any_class():
    class Marked(torch.Tensor):
        pass

    fake = torch_private.fake_contiguous(torch_private.FakeTensorMode(), (2,), torch.float32, "cpu")
    fake.note = "kept"
    torch_private.make_real(fake, torch.ones(2), Marked)
    assert (type(fake), fake.tolist(), vars(fake)) == (Marked, [1, 1], {"note": "kept"})
    leaf = torch_private.leaf_of_class(torch.ones(2), Marked)
    assert type(leaf) is Marked and leaf._base is None
    assert torch_private.is_view_of(leaf[0], leaf) and not torch_private.is_view_of(leaf + 1, leaf)


def test_each_backward_pass_can_be_wrapped():
    seen, x = [], torch.ones(2, requires_grad=True)

    @contextlib.contextmanager
    def note(roots, inputs, may_be_unused, accumulates):
        seen.append((len(roots), len(inputs), may_be_unused, accumulates))
        yield

    with per_thread.replaced([torch_private.around_backward(note)]):
        torch.autograd.backward([x.sum(), x.mean()])
        torch.autograd.grad(x.sum(), x)
    assert seen == [(2, 0, True, True), (1, 1, False, False)] and x.grad.tolist() == [1.5, 1.5]


def test_custom_functions_and_transforms_are_recognized():
    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * torch_private.is_in_custom_function()

    with torch.no_grad():
        assert Probe.apply(torch.ones(())) == 1 and not torch_private.is_in_custom_function()
    assert torch.vmap(lambda x: x * torch_private.is_wrapped(x))(torch.ones(1)) == 1
    assert not torch_private.is_wrapped(torch_private.revived(torch.ones(1)))


def test_the_functions_behind_scalers_packing_and_sparse_adam_are_those_that_run():
    seen = set()

    class Functions(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.add(function)
            return function(*args, **(kwargs or {}))

    table, scaler, rnn = torch.nn.Embedding(2, 2, sparse=True), torch.amp.GradScaler("cpu"), torch.nn.utils.rnn
    with Functions(), per_thread.replaced([(*torch_private.sparse_adam_home(), lambda *_, **__: seen.add("update"))]):
        packed = rnn.pack_padded_sequence(table(torch.tensor([[0]])), [1])
        scaler.scale(rnn.pad_packed_sequence(packed)[0].sum()).backward()
        scaler.step(torch.optim.SparseAdam(list(table.parameters())))
        scaler.update()
    assert seen >= {*torch_private.scaler_kernels(), *torch_private.packing_functions(), "update"}
    fused = torch.optim.Adam(table.parameters(), fused=True)
    before = dict(vars(fused))
    torch_private.unscale_outside(fused)
    assert [before[name] for name, value in vars(fused).items() if value is False and before[name]] == [True]


@pytest.mark.filterwarnings("ignore:torch.distributed.nn.functional:FutureWarning")
def test_the_default_store_and_the_ways_of_a_wrapper(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist, seen = torch.distributed, []
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        assert torch_private.default_store().add("count", 2) == 2
        assert torch_private.group_named(dist.group.WORLD.group_name) is dist.group.WORLD
        with per_thread.replaced([replacement := torch_private.without_async_tensors()]):
            assert type(replacement[0].all_reduce(torch.ones(1), "sum", dist.group.WORLD)) is torch.Tensor
        x = torch.ones(1, requires_grad=True)
        nodes = differentiable.all_gather(x)[0].grad_fn, differentiable.broadcast(x, 0).grad_fn
        assert tuple(node._forward_cls for node in nodes) == torch_private.differentiable_collectives()
        assert nodes[1].src == 0
        wrapper = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        assert torch_private.own_ways_of(wrapper) == []
        wrapper.register_comm_hook(None, lambda _, bucket: None)
        assert torch_private.own_ways_of(wrapper) == ["a communication hook"]
    finally:
        dist.destroy_process_group()
    weight, tally = torch.ones((), requires_grad=True), torch.zeros(1, dtype=torch.int32)
    weight.register_post_accumulate_grad_hook(lambda _: seen.append(torch_private.is_reducers_tally(tally)))
    weight.sin().backward()
    assert seen == [True] and not torch_private.is_reducers_tally(tally)
