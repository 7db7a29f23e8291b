"""torch's autograd inside a registered operator or a backward pass, where it is normally off."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def output_and_gradients(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], grad_output: Tensor | float
) -> tuple[Tensor, Sequence[Tensor]]:
    """`torch.func.vjp` would be shorter, but cannot run under a checkpoint or a dispatch mode."""
    own_memory = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)  # Not the caller's checkpoint's.
    with torch.inference_mode(False), torch.enable_grad(), own_memory:
        leaves = [x.detach().requires_grad_() for x in inputs]
        output = function(*leaves)
        incoming = grad_output if isinstance(grad_output, Tensor) else torch.full_like(output, grad_output)
        return output.detach(), torch.autograd.grad(output, leaves, incoming, materialize_grads=True)
