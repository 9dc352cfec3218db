"""One of two ranks that test_collectives.py starts. It prints each check that passes."""

import copy
import datetime
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

RANK = int(sys.argv[1])


def mine(*values):
    return torch.tensor(values, dtype=torch.bfloat16, device="npu") + 10 * RANK


def collectives():
    total, mean, sent = mine(1, 2), mine(1, 2), mine(1, 2)
    dist.all_reduce(total, async_op=True).wait()
    dist.all_reduce(mean, dist.ReduceOp.AVG)
    dist.broadcast(sent, 1)
    assert (total.tolist(), mean.tolist(), sent.tolist()) == ([12, 14], [6, 7], [11, 12])
    gathered, share, swapped = mine(0, 0), mine(0), mine(0, 0)
    dist.all_gather_into_tensor(gathered, mine(1))
    dist.reduce_scatter_tensor(share, mine(1, 2))
    dist.all_to_all_single(swapped, mine(1, 2))
    assert (gathered.tolist(), share.item()) == ([1, 11], 12 + 2 * RANK)
    assert swapped.tolist() == [1 + RANK, 11 + RANK]
    names = [None, None]
    dist.all_gather_object(names, f"rank {RANK}")
    assert names == ["rank 0", "rank 1"]
    dist.barrier()


def transfers():
    received, sent = mine(0), mine(1)
    for work in (dist.irecv(received, 1 - RANK), dist.isend(sent, 1 - RANK)):
        work.wait()
    assert received.item() == 11 - 10 * RANK


def graph():
    x, captured = mine(1), torch.npu.NPUGraph()
    with torch.npu.graph(captured):
        dist.all_reduce(x)
    captured.replay()
    captured.replay()
    assert x.item() == 24


def train_like_the_cpu(distribute, own_rows):
    """One step of SGD must give the weights that the CPU gets from the whole batch."""
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
    batch, model = torch.randn(4, 8), distribute(copy.deepcopy(reference).npu())
    for module, rows in ((reference, batch), (model, batch[own_rows].npu())):
        module(rows).square().mean().backward()
        torch.optim.SGD(module.parameters(), lr=1).step()
    for actual, expected in zip(model.parameters(), reference.parameters(), strict=True):
        whole = actual.full_tensor() if isinstance(actual, DTensor) else actual
        torch.testing.assert_close(whole.cpu(), expected)


def ddp():
    train_like_the_cpu(nn.parallel.DistributedDataParallel, slice(RANK, None, 2))


def fsdp2():
    mesh = init_device_mesh("npu", (2,))
    train_like_the_cpu(lambda model: fully_shard(model, mesh=mesh), slice(RANK, None, 2))


def tensor_parallel():
    mesh, plan = init_device_mesh("npu", (2,)), {"0": ColwiseParallel(), "2": RowwiseParallel()}
    train_like_the_cpu(lambda model: parallelize_module(model, mesh, plan), slice(None))


torch.npu.set_device(RANK)
limit = datetime.timedelta(seconds=120)
dist.init_process_group("hccl", f"file://{sys.argv[2]}", limit, world_size=2, rank=RANK)
for check in (collectives, transfers, graph, ddp, fsdp2, tensor_parallel):
    check()
    print(check.__name__, flush=True)
dist.destroy_process_group()
