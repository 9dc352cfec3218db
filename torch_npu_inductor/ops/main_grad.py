"""Adds a weight's gradient to a float32 buffer, as Megatron and MindSpeed do."""

import torch
from torch import Tensor

from torch_npu_inductor.errors import BadOperands


def npu_matmul_add_fp32(total_input: Tensor, grad_output: Tensor, main_grad: Tensor) -> None:
    """`main_grad += grad_output.T @ total_input` over all leading axes, in float32 throughout."""
    x, dy = (each.detach().flatten(0, -2) for each in (total_input, grad_output))
    if main_grad.dtype != torch.float32 or main_grad.shape != (dy.shape[1], x.shape[1]):
        raise BadOperands(
            f"main_grad is {main_grad.dtype} of shape {tuple(main_grad.shape)}. "
            f"Give float32 of shape {(dy.shape[1], x.shape[1])}."
        )
    if x.shape[0]:  # An expert may have had no tokens.
        torch.addmm(main_grad, dy.t(), x, out_dtype=torch.float32, out=main_grad)
