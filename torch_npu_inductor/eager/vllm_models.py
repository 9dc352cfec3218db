"""vLLM's models with a fused MLP. vLLM lets a plugin replace a whole model, but not its MLP."""

from typing import Any

import torch
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.models import qwen3

from torch_npu_inductor.eager.custom_operators import swiglu_linear


class FusedMlp(torch.nn.Module):
    """It takes over an MLP's layers under their names, so their weights load as before."""

    def __init__(self, mlp: Any) -> None:
        super().__init__()
        self.gate_up_proj, self.down_proj = mlp.gate_up_proj, mlp.down_proj

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down_proj(swiglu_linear(x, self.gate_up_proj.weight))[0]


class Qwen3ForCausalLM(qwen3.Qwen3ForCausalLM):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        for layer in self.model.layers if vllm_config.lora_config is None else ():
            if _only_multiplies(getattr(layer, "mlp", None)):
                layer.mlp = FusedMlp(layer.mlp)


def _only_multiplies(mlp: Any) -> bool:
    """Whether its first layer is `linear` and no more. vllm-ascend's `custom_op` communicates."""
    if type(mlp) is not qwen3.Qwen3MLP:
        return False
    first = mlp.gate_up_proj
    is_unquantised = isinstance(first.quant_method, UnquantizedLinearMethod)
    return is_unquantised and first.bias is None and getattr(first, "custom_op", None) is None
