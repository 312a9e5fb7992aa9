import copy
import os

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from lastgood.replay.standins.peers import answer_collectives, place_in_world


def join(size=2):
    answer_collectives()
    dist.init_process_group("gloo", rank=1, world_size=size)


@pytest.mark.parametrize(
    ("arguments", "env", "place"),
    [
        ({"rank": 3, "world_size": 8}, {"RANK": "1", "WORLD_SIZE": "2"}, (3, 8)),
        ({"rank": -1, "world_size": -1}, {"RANK": "0", "WORLD_SIZE": "2", "SLURM_PROCID": "5"}, (0, 2)),
        ({"init_method": "file:///meet?rank=2&world_size=4"}, {}, (2, 4)),
        ({"backend": "mpi"}, {"OMPI_COMM_WORLD_RANK": "5", "OMPI_COMM_WORLD_SIZE": "6"}, (5, 6)),
        ({}, {}, (0, 1)),
    ],
)
def test_the_place_is_the_one_asked_for(arguments, env, place):
    assert place_in_world(arguments, env) == place


def test_any_backend_starts_without_a_socket(alone, tmp_path):
    @alone
    def _():
        answer_collectives()
        sockets = psutil.Process().net_connections("all")
        store = dist.TCPStore("127.0.0.1", 0, 2, False)
        for backend, options in [
            ("nccl", {"device_id": torch.device("cuda:3")}),
            ("gloo", {"init_method": f"file://{tmp_path}/meet"}),
            ("cpu:gloo,cuda:nccl", {"store": store, "rank": 1, "world_size": 2}),
            ("mpi", {}),
            (None, {}),
        ]:
            dist.init_process_group(backend, **options)
            assert (dist.get_rank(), dist.get_world_size(), dist.get_backend()) == (1, 2, backend or "undefined")
            assert dist.get_backend(dist.new_group()) == dist.get_backend()
            assert dist.group.WORLD._get_backend_name() == "lastgood"  # SyncBatchNorm picks its collective by this
            dist.barrier(device_ids=[3])
            assert len(psutil.Process().net_connections("all")) == len(sockets)
            dist.destroy_process_group()


def test_as_rank_zero(alone):
    @alone
    def _():
        answer_collectives(as_rank_zero=True)
        dist.init_process_group("nccl", rank=5, world_size=8)
        assert (dist.get_rank(), dist.get_world_size(), os.environ["RANK"], os.environ["WORLD_SIZE"]) == (
            0,
            1,
            "0",
            "1",
        )


def test_reductions(alone):
    @alone
    def _():
        join(3)
        ops = dist.ReduceOp
        for op, want in ((ops.SUM, 6), (ops.AVG, 2), (ops.MAX, 2), (ops.MIN, 2), (ops.PRODUCT, 8)):
            value = torch.tensor(2.0, requires_grad=True)
            work = dist.all_reduce(value, op, async_op=True)
            assert work.wait()
            assert work.get_future().wait()[0].item() == value.item() == want
        value = torch.tensor(2)
        dist.reduce(value, dst=0), dist.broadcast(value, src=0)
        assert value.item() == 2
        dist.reduce(value, dst=1)
        assert value.item() == 6
        part = torch.empty(2)
        dist.reduce_scatter_tensor(part, torch.arange(6.0))
        assert part.tolist() == [6, 9]
        dist.reduce_scatter(part, list(torch.arange(6.0).chunk(3)), ops.MAX)
        assert part.tolist() == [2, 3]


def test_gathers_and_exchanges(alone):
    @alone
    def _():
        join()
        own, whole = torch.tensor([1.0, 2.0]), torch.empty(2, 2)
        for gather in (
            lambda: dist.all_gather(list(whole), own),
            lambda: dist.all_gather_into_tensor(whole, own),
            lambda: dist.gather(own, list(whole), dst=1),
            lambda: dist.all_to_all(list(whole), [own * 5, own]),
            lambda: dist.all_to_all_single(whole, torch.stack([own * 5, own])),
        ):
            whole.zero_()
            gather()
            assert whole.tolist() == [[1, 2], [1, 2]]
        dist.gather(own, dst=0), dist.scatter(own, src=0), dist.monitored_barrier()
        dist.scatter(own, [own, own + 1], src=1)
        assert own.tolist() == [2, 3]

        received = torch.full((2,), torch.nan)
        assert (dist.recv(received), received.tolist()) == (0, [0, 0])
        for work in dist.batch_isend_irecv([dist.P2POp(dist.irecv, received, 0), dist.P2POp(dist.isend, own, 0)]):
            work.wait()
        assert received.tolist() == [2, 3]


def test_objects(alone):
    @alone
    def _():
        join()
        objects = ["mine", None]
        dist.broadcast_object_list(objects, src=0), dist.recv_object_list(objects, src=0)
        dist.scatter_object_list(objects, None, src=0), dist.send_object_list(objects, dst=0)
        assert objects == ["mine", None]
        dist.all_gather_object(objects, {"loss": 1})
        assert objects == [{"loss": 1}] * 2
        dist.gather_object("x", dst=0), dist.gather_object("y", objects, dst=1)
        assert objects == ["y", "y"]


def test_subgroups_meshes_and_functional_collectives(alone):
    @alone
    def _():
        from torch.distributed import _functional_collectives as functional
        from torch.distributed.device_mesh import init_device_mesh

        join(6)
        assert dist.get_rank(dist.new_group([0, 2], backend="nccl")) == -1
        mesh = init_device_mesh("cpu", (2, 3), mesh_dim_names=("data", "tensor"))
        assert dist.get_process_group_ranks(mesh.get_group("data")) == [1, 4]
        values, group = torch.arange(3.0), mesh.get_group("tensor")
        assert functional.all_reduce(values, "sum", group).tolist() == [0, 3, 6]
        assert functional.all_gather_tensor(values, 0, mesh["data"]).tolist() == [0, 1, 2] * 2
        assert functional.reduce_scatter_tensor(values, "sum", 0, group).tolist() == [3]
        assert functional.all_to_all_single(values, None, None, group).tolist() == [1, 1, 1]
        assert functional.broadcast(values, 0, group).tolist() == [0, 1, 2]
        dist.destroy_process_group(group)


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "options", [{}, {"find_unused_parameters": True}, {"static_graph": True}, {"gradient_as_bucket_view": True}]
)
def test_ddp_trains_as_the_bare_model_does(alone, options):
    @alone
    def _():
        join()
        bare = nn.Sequential(nn.Linear(4, 600), nn.BatchNorm1d(600), nn.Linear(600, 600), nn.Linear(600, 1))
        if options.get("find_unused_parameters"):
            bare.unused = nn.Parameter(torch.ones(1))
        wrapped = DistributedDataParallel(copy.deepcopy(bare), bucket_cap_mb=1, **options)
        for step, batch in enumerate(torch.randn(4, 8, 4)):
            bare.zero_grad(), wrapped.zero_grad()
            bare(batch).square().mean().backward()
            with wrapped.no_sync() if step == 2 else Watching():
                wrapped(batch).square().mean().backward()
            torch.testing.assert_close([p.grad for p in wrapped.parameters()], [p.grad for p in bare.parameters()])
        torch.testing.assert_close(wrapped.module.state_dict(), bare.state_dict())


@pytest.mark.skipif(torch.__version__ < "2.7", reason="FSDP2 needed a GPU")
def test_fsdp2_trains_its_own_shard(alone):
    @alone
    def _():
        from torch.distributed._composable.fsdp import fully_shard
        from torch.distributed.device_mesh import init_device_mesh

        join()
        model = nn.Linear(3, 4, bias=False)
        shard = model.weight[2:].detach().clone()
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        with Watching():
            output = model(torch.eye(3))
            output.sum().backward()
        assert output.T.tolist() == shard.repeat(2, 1).tolist()
        assert nn.utils.clip_grad_norm_(model.parameters(), 100).full_tensor().item() == pytest.approx(12**0.5)
        torch.optim.SGD(model.parameters(), lr=1).step()
        torch.testing.assert_close(model.weight.to_local(), shard - 1)


@pytest.mark.skipif(not hasattr(dist, "split_group"), reason="this torch has no split_group")
def test_what_newer_frameworks_ask_of_a_group(alone):
    @alone
    def _():
        from torch.distributed import distributed_c10d

        join(4)
        half = dist.split_group(split_ranks=[[0, 2], [1, 3]])
        assert (dist.get_process_group_ranks(half), half.rank(), dist.get_backend(half)) == ([1, 3], 0, "gloo")
        assert dist.get_process_group_ranks(dist.split_group(half, [[0], [1]])) == [1]
        assert dist.split_group(split_ranks=[[0, 2]]) is None
        with pytest.warns(UserWarning, match="deprecated"):
            assert distributed_c10d._get_pg_default_device() == torch.device("cpu")
        assert half._get_backend(torch.device("cuda")).options._timeout.total_seconds() > 0
        whole, options = torch.zeros(2, 2), dist.GatherOptions()
        for options.rootRank, want in ((1, [[0, 0]] * 2), (0, [[1, 2]] * 2)):  # as `dist.gather_single` calls it
            half.gather_single(whole, torch.tensor([1.0, 2.0]), options).wait()
            assert whole.tolist() == want


@pytest.mark.parametrize("to", [0, 1])
def test_a_sharded_optimizer_is_consolidated(alone, to):
    @alone
    def _():
        join()
        from torch.distributed.optim import ZeroRedundancyOptimizer

        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
        model(torch.ones(4)).sum().backward()
        optimizer.step(), optimizer.consolidate_state_dict(to)
        assert to == 0 or len(optimizer.state_dict()["state"]) == 2
