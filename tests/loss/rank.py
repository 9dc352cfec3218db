"""One of two ranks that test_ranks.py starts. Each check compares with one process on the CPU."""

import copy
import datetime
import sys

import torch
import torch.distributed as dist
from compiling import count_of, launches
from heads import CLASSES, FEATURES, random_head
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import torch_npu_inductor
from torch_npu_inductor import fuse_loss, linear_log_probs

RANK = int(sys.argv[1])
DEVICE = f"npu:{RANK}"
torch.npu.set_device(RANK)
limit = datetime.timedelta(seconds=300)
dist.init_process_group("hccl", f"file://{sys.argv[2]}", limit, world_size=2, rank=RANK)
torch_npu_inductor.enable(mode="predict", max_candidates=1)


def done(name, found, wanted, before):
    assert count_of("logit_gradients", launches(DEVICE) - before)
    for ours, cpus in zip(found, wanted, strict=True):
        torch.testing.assert_close(ours.cpu(), cpus, rtol=1e-4, atol=1e-4 * float(cpus.abs().max()))
    print(name)


def scored(function, hidden, weight, targets, **options):
    learned = [x.clone().requires_grad_() for x in (hidden, weight)]
    log_probs, entropy = function(*learned, targets, **options)
    gradients = torch.autograd.grad((log_probs * targets).mean() + entropy.sum(), learned)
    return [x.detach() for x in (log_probs, entropy, *gradients)]


hidden, weight, targets = random_head(dtype=torch.float32)
targets[0, :3] = torch.tensor([-100, 3099, 3100])
own = slice(3100) if RANK == 0 else slice(3100, None)
*whole, of_weight = scored(linear_log_probs, hidden, weight, targets)
for name, function in {
    "sharded": linear_log_probs,
    "traced": torch.compile(linear_log_probs, backend="aot_eager", fullgraph=True),
}.items():
    before, operands = launches(DEVICE), (x.npu() for x in (hidden, weight[own], targets))
    done(
        name, scored(function, *operands, group=dist.group.WORLD), [*whole, of_weight[own]], before
    )

torch.manual_seed(0)
sizes = {"vocab_size": CLASSES, "hidden_size": FEATURES, "intermediate_size": 64}
reference = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2, num_hidden_layers=1))
tokens = random_head().targets
ddp, fsdp, head_apart = (fuse_loss(copy.deepcopy(reference).npu()) for _ in range(3))
mesh = init_device_mesh("npu", (2,))
for module in (*fsdp.model.layers, fsdp, head_apart.lm_head, head_apart):
    fully_shard(module, mesh=mesh)
reference(tokens, labels=tokens).loss.backward()
models = {
    "DDP": torch.nn.parallel.DistributedDataParallel(ddp),
    "FSDP2": fsdp,
    "head apart": head_apart,
}
for name, model in models.items():
    before, mine = launches(DEVICE), tokens[RANK::2].npu()
    model(mine, labels=mine).loss.backward()
    gradients = [x.grad if name == "DDP" else x.grad.full_tensor() for x in model.parameters()]
    done(name, gradients, [x.grad for x in reference.parameters()], before)
dist.destroy_process_group()
