"""Every private name of torch that the project uses, each beside a stand-in made of public calls.

A name is looked up once. If a new torch lacks it, the stand-in takes its place, which is slower and otherwise the same.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .nested_autograd import output_and_gradients

STAND_INS: dict[str, Any] = {}
"""By their names in this module."""


def _prefer(private: str) -> Callable[[Any], Any]:
    """Replaces a stand-in with `private`, which is "module:attributes", if this torch has that."""
    module, _, attributes = private.partition(":")

    def choose(stand_in: Any) -> Any:
        STAND_INS[stand_in.__name__] = stand_in
        try:
            return functools.reduce(getattr, attributes.split("."), importlib.import_module(module))
        except (ImportError, AttributeError):
            return stand_in

    return choose


# Faster arithmetic on the CPU. docs/results.md has what each gains.


@_prefer("torch:ops.mkldnn._linear_pointwise.default")
def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None, *_activation: Any) -> Tensor:
    return F.linear(x, weight, bias)


@_prefer("torch:ops.aten._scaled_dot_product_flash_attention_for_cpu.default")
def attention_forward(
    q: Tensor, k: Tensor, v: Tensor, *, is_causal: bool, attn_mask: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The result, and the log-sum-exps that spare `attention_backward` a second forward pass."""
    return F.scaled_dot_product_attention(q, k, v, attn_mask, is_causal=is_causal), None


@_prefer("torch:ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default")
def attention_backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    logsumexp: Tensor | None,
    *,
    dropout_p: float,
    is_causal: bool,
    attn_mask: Tensor | None,
) -> Sequence[Tensor]:
    attend = functools.partial(F.scaled_dot_product_attention, attn_mask=attn_mask, is_causal=is_causal)
    return output_and_gradients(attend, (q, k, v), grad_out)[1]


@_prefer("torch.cpu:_is_avx512_bf16_supported")
def cpu_has_bfloat16() -> bool:
    return hasattr(torch.cpu, "get_capabilities") and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


# What torch does not tell or do through any public name.


@_prefer("torch:_assert_async")
def assert_on_device(condition: Tensor, message: str) -> None:
    """The stand-in waits for the device."""
    if not condition:
        raise RuntimeError(message)


@_prefer("torch:_C._are_functorch_transforms_active")
def in_function_transform() -> bool:
    """With the stand-in, a transform is refused only where it meets one of our autograd Functions."""
    return False


@_prefer("torch:_C._len_torch_dispatch_stack")
def count_dispatch_modes() -> int:
    return 1


@_prefer("torch.utils._python_dispatch:_get_current_dispatch_mode_stack")
def dispatch_modes() -> list[Any] | None:
    return None


def in_selective_checkpoint() -> bool:
    """Whether a checkpoint may be keeping the results of torch's operations. True if there is no way to tell."""
    if not count_dispatch_modes():
        return False
    modes = dispatch_modes()
    return modes is None or any(type(mode).__module__ == "torch.utils.checkpoint" for mode in modes)


@_prefer("torch.utils._python_dispatch:TorchDispatchMode")
class DispatchMode(contextlib.nullcontext[None]):
    """The stand-in watches nothing."""


class FollowsDevice(nn.Module):
    """A layer that is told where it is moved. Buffers would follow it too, but would also take its new dtype."""

    def move_to(self, convert: Callable[[Tensor], Tensor]) -> None:
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        self.move_to(fn)
        return super()._apply(fn, *args, **kwargs)
