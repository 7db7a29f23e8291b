"""Matrix products for the fallbacks, on whichever of PyTorch's CPU libraries is faster for the operands.

torch sends fp32 to MKL, which is slow on AMD processors and on thin products, so large ones go to oneDNN.
bf16 goes there anyway.

oneDNN generates code for each shape that it meets, which takes half a millisecond, and keeps half a megabyte of it.
A fallback therefore uses `cut` on every size that may change from call to call, and multiplies only a few shapes.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import compat
from .precision import cast, product_dtype, sum_dtype

HAS_ONEDNN = torch.backends.mkldnn.is_available()
ONEDNN_MIN_WORK = 1 << 22
"""Below this many multiply-adds, oneDNN's 15 µs of set-up outweigh its gain."""
THIN_ROWS = 16
"""A product with fewer rows is bound by reading its right operand, and takes about as long as one with this many."""
WORK_PER_COPY = 256
"""oneDNN needs a row-major left operand. Transposing an element for it pays if it serves this many multiply-adds."""


class Pieces(NamedTuple):
    """Rows, padded to fill `number` pieces of `size` each."""

    number: int
    size: int

    def pad(self, x: Tensor, value: float = 0) -> Tensor:
        padding = self.number * self.size - x.shape[0]
        return F.pad(x, (0, 0) * (x.ndim - 1) + (0, padding), value=value) if padding else x

    def split(self, x: Tensor | None, value: float = 0) -> list[Any]:
        """Only the last piece is a copy. The pieces of None are None."""
        if x is None:
            return [None] * self.number
        if self.number == 1:
            return [self.pad(x, value)]
        *full, last = x.split(self.size)
        return [*full, Pieces(1, self.size).pad(last, value)]


def cut(n_rows: int, most: int, is_rounded: bool, sizes_per_octave: int = 8) -> Pieces:
    """Equal pieces of about `most` rows or fewer."""
    size = -(-n_rows // -(-n_rows // most))
    if is_rounded:
        unit = size_unit(size, sizes_per_octave)
        size = -(-size // unit) * unit
    return Pieces(-(-n_rows // size), size)


def size_unit(size: int, sizes_per_octave: int = 8) -> int:
    """What a size is rounded to. Small sizes get fewer steps than asked for, since their padding costs little."""
    octave = 1 << (size - 1).bit_length()
    return max(octave // (2 * sizes_per_octave), min(octave // 4, 64), 1)


def uses_onednn(x: Tensor, work: int = ONEDNN_MIN_WORK) -> bool:
    """Whether a product of x, a large one or one of about so many multiply-adds, needs rounded sizes."""
    return x.is_cpu and work >= ONEDNN_MIN_WORK and x.dtype != torch.float64


def work_dtype(x: Tensor, work: int) -> torch.dtype:
    """The dtype in which to take such a product. A small one is faster in fp32 than in bf16."""
    return product_dtype(x) if work >= ONEDNN_MIN_WORK else sum_dtype(x)


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """left @ right + bias, for matrices. The bias is a row."""
    if _suits_onednn(left, right):
        height, width = left.shape[0], right.shape[1]
        if left.is_contiguous():
            return _onednn(left, right, bias)
        if width >= WORK_PER_COPY:
            return _onednn(left.contiguous(), right, bias)
        if bias is None and left.T.is_contiguous():
            depth = left.shape[1]
            if height * depth >= WORK_PER_COPY * (height + depth):
                return _onednn(right.T.contiguous(), left.T, None).T.contiguous()
    return torch.mm(left, right) if bias is None else torch.addmm(bias, left, right)


def add_product(total: Tensor | None, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """total + left @ right, in place. The sum is kept in `dtype`, which may be wider than the operands'."""
    if total is not None and left.dtype == dtype != torch.bfloat16 and not _suits_onednn(left, right):
        return total.addmm_(left, right)
    term = cast(product(left, right), dtype)
    return term if total is None else total.add_(term)


def _onednn(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    bias = None if bias is None else bias.contiguous()
    return compat.onednn_linear(left, right.T, bias, "none", [], "")


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    return (
        right.numel() * max(left.shape[0], THIN_ROWS) >= ONEDNN_MIN_WORK
        and left.numel() > 0
        and left.dtype == torch.float32
        and left.is_cpu
        and (right.is_contiguous() or right.T.is_contiguous())
        and HAS_ONEDNN
        and bool(torch.backends.mkldnn.enabled)
    )
