"""One of two ranks that test_training.py starts. Rank 1 has only CATLASS named."""

import copy
import datetime
import sys

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from transformers import LlamaConfig, LlamaForCausalLM

import torch_npu_inductor

RANK = int(sys.argv[1])
torch.npu.set_device(RANK)
limit = datetime.timedelta(seconds=900)
dist.init_process_group("hccl", f"file://{sys.argv[2]}", limit, world_size=2, rank=RANK)

torch.manual_seed(0)
sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
reference = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2, use_cache=False))
reference.gradient_checkpointing_enable({"use_reentrant": False})
lora = LoraConfig(r=8, target_modules=["q_proj", "v_proj", "down_proj"], init_lora_weights=False)
reference = get_peft_model(reference, lora).train()
model = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(reference).npu())
tokens = torch.randint(64, (4, 10))
own = tokens[RANK::2].npu()


def step():
    model.zero_grad()
    model(own, labels=own).loss.backward()


torch_npu_inductor.enable(max_candidates=1)
comparison = torch_npu_inductor.compare(step, steps=1)
assert comparison.untuned == (), comparison
assert RANK == 0 or "vendor matmul" not in {each.kind for each in comparison.kernels}, comparison

reference(tokens, labels=tokens).loss.backward()
pairs = zip(model.parameters(), reference.parameters(), strict=True)
trained = [(ours.grad.cpu(), cpus.grad) for ours, cpus in pairs if cpus.requires_grad]
for ours, cpus in trained:
    torch.testing.assert_close(ours, cpus, rtol=1e-4, atol=1e-4 * float(cpus.abs().max()))
print(len(trained), "gradients")

mesh, x, w = init_device_mesh("npu", (2,)), torch.randn(6, 32), torch.randn(32, 48)
product = distribute_tensor(x.npu(), mesh, [Replicate()]) @ distribute_tensor(
    w.npu(), mesh, [Shard(1)]
)
torch.testing.assert_close(product.full_tensor().cpu(), x @ w)
print("a shard of", torch_npu_inductor.report()[-1].n)
dist.destroy_process_group()
