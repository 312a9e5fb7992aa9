"""Fails when torch changes a private API that lastgood relies on."""

import inspect

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader

from lastgood.intercept import registry
from lastgood.tensors import torch_private


def test_the_loader_still_has_the_parts_that_are_tapped():
    assert "_utils.worker._worker_loop" in inspect.getsource(torch_private.WorkerIterator.__init__)
    assert "self._process_data(" in inspect.getsource(torch_private.WorkerIterator._next_data)
    assert "self._next_index()" in inspect.getsource(torch_private.WorkerIterator._try_put_index)
    assert "fetcher.fetch(index)" in inspect.getsource(torch_private.worker_module._worker_loop)
    assert 'hasattr(data, "pin_memory")' in inspect.getsource(torch_private.pin_memory)
    assert torch_private.fetch_batch(range(10), True, torch.tensor, [7, 3]).tolist() == [7, 3]
    assert not torch_private.is_batched(iter(DataLoader(range(10), batch_size=None)))


def test_a_function_that_is_never_compiled_is_still_inlined():
    graphs = []

    @torch_private.never_compile
    def double(x):
        return x * 2

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    assert torch.compile(lambda x: double(x) + 1, backend=backend, fullgraph=True)(torch.ones(1)).item() == 3
    assert len(graphs) == 1
    assert torch_private.set_eval_frame(None) is None


def test_modes_can_be_counted_pushed_and_removed():
    class Quiet(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    ours = Quiet()
    assert torch_private.dispatch_mode_count() == 0 and torch_private.push_only_function_mode(ours)
    with Quiet():
        assert not torch_private.push_only_function_mode(Quiet())
        assert torch_private.remove_function_mode(ours)
    assert not torch_private.remove_function_mode(ours)


def test_tensors_and_modules_show_what_is_read_of_them():
    tensor, norm = torch.zeros(4), nn.BatchNorm1d(2)
    tensor[1:].add_(1)
    assert torch_private.version(tensor) == 1 and torch_private.view_bases([tensor[1:]])[0] is tensor
    assert torch_private.local_part(tensor) is tensor and torch_private.local_part(tensor.to_sparse()) is None
    assert torch_private.sparse_values(tensor.to_sparse()).tolist() == [1, 1, 1]
    norm.register_buffer("cache", tensor, persistent=False)
    assert [key for _, key, _ in torch_private.state_slots(norm)] == list(norm.state_dict())
    compiled = torch.compile(norm, backend="eager")
    assert torch_private.unwrap(compiled) is norm and torch_private.is_compiled(compiled)
    assert torch_private.is_loss_module(nn.BCELoss()) and not torch_private.is_compiled(norm)
    assert not torch_private.is_symbolic()
    assert torch.vmap(lambda x: x + torch_private.is_symbolic())(torch.zeros(1)).item() == 1


def test_the_loss_scale_can_be_read_and_set():
    scaler = torch.amp.GradScaler("cpu")
    torch_private.set_loss_scale(scaler, 8.0)
    assert scaler.scale(torch.ones(())).item() == torch_private.loss_scale(scaler).item() == 8


def test_a_backward_node_has_the_number_that_its_forward_op_saw():
    seen, leaf = [], torch.ones(2, requires_grad=True)
    root = leaf.sqrt()
    number = torch_private.next_node_number() - 1
    root.grad_fn.register_prehook(lambda _: seen.append(torch_private.number_of(torch_private.backward_node())))
    root.sum().backward()
    assert seen == [number]
    assert torch_private.storage_id(leaf[1:]) == torch_private.storage_id(leaf) != torch_private.storage_id(root)
    assert torch_private.written_arguments(torch.ops.aten.add_.Tensor, (1, 2), {}) == [1]


def test_every_patch_has_its_target():
    assert [status.target for status in registry.survey() if status.state == "missing"] == []


def test_autograd_says_whether_it_is_running_and_which_node_is_newer():
    seen, first = [], torch_private.next_node_number()
    root = torch.ones((), requires_grad=True).sqrt()
    root.register_hook(lambda _: seen.append(torch_private.is_in_backward()))
    root.backward()
    assert (seen, torch_private.is_in_backward()) == ([True], False)
    assert (torch_private.node_number(root), torch_private.node_number(root.detach())) == (first, -1)


def test_a_gradient_shows_that_it_was_changed():
    (weight := torch.ones(2, requires_grad=True)).sum().backward()
    before = torch_private.gradient_versions([weight])
    assert before == torch_private.gradient_versions([weight])
    torch.nn.utils.clip_grad_norm_([weight], 10)
    assert before != torch_private.gradient_versions([weight]) and torch_private.can_start_cuda()
