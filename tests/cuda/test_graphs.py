"""CUDA graphs: lastgood keeps out of their memory, and changes no data whose update it cannot hold back."""

import re
import sys

import pytest

from tests.surviving.test_gate import SKIP

pytestmark = pytest.mark.gpu

START = """
    import sys, torch, torch.nn.functional as F
    from torch.utils.data import DataLoader, TensorDataset
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(8, 4), torch.nn.Linear(4, 3)).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    ids = torch.arange(24) % 7
    ids[13] = 99 if "bad" in sys.argv else 0
    loader = DataLoader(TensorDataset(ids), 2)
    def done():
        print([each.tolist() for each in model.parameters()])
"""
CAPTURED = """
    x, y = torch.zeros(2, 2, dtype=torch.long, device="cuda")
    def gradients():
        F.cross_entropy(model(x), y).backward()
    def by_hand():
        for weight in model.parameters():
            weight.data -= 0.1 * weight.grad
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        for _ in range(3):
            optimizer.zero_grad(); gradients(); optimizer.step()
    stream.synchronize()
    optimizer.zero_grad()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        gradients()
        {"optimizer": optimizer.step, "by_hand": by_hand, "outside": int}[sys.argv[1]]()
    for number, (batch,) in enumerate(loader):
        if number != 6 or "leave_out" not in sys.argv:
            x.copy_(batch)
            graph.replay()
            if "outside" in sys.argv:
                optimizer.step()
    done()
"""
COMPILED = """
    if "direct" in sys.argv:  # as under mode="reduce-overhead", where no module is called inside the graph
        import torch._dynamo.backends.cudagraphs as backend
        def direct(graph, _):
            torch.fx._lazy_graph_module._LazyGraphModule.force_recompile(graph)
            def run(args):
                given = list(args)
                args.clear()
                return graph.forward(*given)
            run._boxed_call = True
            return run
        backend.boxed_nop = direct
    loss_of = torch.compile(lambda x: F.cross_entropy(model(x), x % 3), backend="cudagraphs")
    for number, (batch,) in enumerate(loader):
        if number != 6 or "leave_out" not in sys.argv:
            optimizer.zero_grad()
            loss_of(batch.cuda()).backward()
            optimizer.step()
    done()
"""
FLAGS = [*SKIP, "--no-replay"]


@pytest.mark.parametrize("update", ["optimizer", "by_hand"])
def test_with_the_update_in_the_graph_a_bad_batch_fails_as_it_would_bare(space, update):
    result = space.run(space.write(START + CAPTURED), update, "bad", flags=FLAGS)
    assert (result.returncode, result.stdout) == (1, "") and "device-side assert" in result.stderr
    assert "dropped" not in result.stderr and "drop" not in space.incident()
    assert re.search("cannot hold back an update.*CUDA graph.*does not cover device-side asserts", result.stderr)


def test_with_the_update_outside_the_graph_the_step_is_dropped(space):
    result = space.run(script := space.write(START + CAPTURED), "outside", "bad", flags=FLAGS)
    assert (result.returncode, result.stdout) == (0, space.call(sys.executable, script, "outside", "leave_out").stdout)
    assert space.incident()["drop"]["count"] == 1 and "cannot hold back" not in result.stderr


@pytest.mark.parametrize("how", ["interpreted", "direct"])
def test_a_function_that_is_compiled_to_graphs_runs_and_is_guarded(space, how):
    script = space.write(START + COMPILED)
    bare = space.call(sys.executable, script, how, "leave_out")
    assert bare.returncode == 0, bare.stderr
    for result in (space.run(script, how, "leave_out"), space.run(script, how, "bad", flags=FLAGS)):
        assert (result.returncode, result.stdout) == (0, bare.stdout), result.stderr
    assert space.incident()["drop"]["count"] == 1


def test_nothing_of_a_guard_gets_into_the_score_function_of_flex_attention(space):
    script = space.write("""
        import torch
        from torch._dynamo.backends.common import aot_autograd
        from torch.nn.attention.flex_attention import flex_attention

        def list_ops(graph, *_, **__):
            parts = [part for _, part in graph.named_children()]
            print(sorted(str(node.target) for part in parts for node in part.graph.nodes if node.op == "call_function"))
            raise SystemExit

        backend = aot_autograd(fw_compiler=lambda graph, _: graph, partition_fn=list_ops)
        slopes, q = torch.ones(2, device="cuda"), torch.ones(1, 2, 128, 16, device="cuda", requires_grad=True)
        torch.compile(flex_attention, backend=backend)(q, q, q, score_mod=lambda s, b, h, i, j: s * slopes[h])
    """)
    bare = space.call(sys.executable, script)
    assert "aten.index" in bare.stdout and space.run(script, flags=FLAGS).stdout == bare.stdout
