"""The tile sizes of the kernels that multiply, for each kind of card.

Each is the largest of a few candidates that, under triton 3.6, 3.8 and 3.9, fits the card and spills next to nothing.
`python -m tests.support.ahead_of_time` prints what the compiler reports, and `bench/tune.py` times others on a GPU.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

ROW_UNIT = 16
"""Buffers with a value for each row are padded to a multiple of this, so that kernels load them in whole vectors."""


class Tiling(NamedTuple):
    """A program keeps `block_m` rows in registers and streams the other operand past them, `block_n` at a time."""

    block_m: int
    block_n: int
    num_warps: int
    num_stages: int


class ByCard(NamedTuple):
    common: Tiling | None
    """For the A100, the L4, the RTX 3090 to 5090 and AMD's cards, and for the two below if they have none."""
    hopper: Tiling | None = None
    b200: Tiling | None = None
    """Its products also need tensor memory, of which it has 512 columns."""


HALF, SINGLE = 2, 4
"""Element sizes. fp32 takes three bf16 parts of each tile, so its tiles are smaller."""

_SOFTMAX = {
    (HALF, 64): ByCard(Tiling(64, 64, 4, 3), hopper=Tiling(64, 128, 4, 3)),
    (HALF, 128): ByCard(Tiling(64, 64, 4, 2), hopper=Tiling(64, 128, 4, 2)),
    (HALF, 256): ByCard(Tiling(64, 32, 4, 2), b200=Tiling(64, 32, 8, 2)),
    (SINGLE, 64): ByCard(Tiling(64, 16, 4, 2), hopper=Tiling(64, 32, 4, 2), b200=Tiling(64, 32, 4, 2)),
    (SINGLE, 128): ByCard(None, hopper=Tiling(64, 16, 4, 1)),
}
_WIDE_FUSION = {
    (HALF, 256): ByCard(Tiling(64, 32, 4, 2), b200=Tiling(32, 32, 4, 2)),
    (SINGLE, 128): ByCard(Tiling(32, 16, 4, 1)),
    (SINGLE, 256): ByCard(Tiling(16, 16, 4, 1)),
}
"""These spill, and run only if the backend is named."""
_SHORT_ATTENTION = {
    (HALF, 32): ByCard(Tiling(32, 32, 2, 1)),
    (HALF, 128): ByCard(Tiling(32, 32, 4, 1)),
    (SINGLE, 16): ByCard(Tiling(32, 32, 2, 1)),
    (SINGLE, 32): ByCard(Tiling(32, 16, 4, 1)),
    (SINGLE, 64): ByCard(Tiling(32, 32, 4, 1)),
    (SINGLE, 128): ByCard(Tiling(32, 16, 4, 1)),  # It spills, and runs only if the backend is named.
}

TILINGS = {
    "softmax": _SOFTMAX,
    "fusion_forward": {
        (HALF, 64): ByCard(Tiling(64, 64, 4, 3)),
        (HALF, 128): ByCard(Tiling(64, 64, 4, 2)),
        (SINGLE, 64): ByCard(Tiling(64, 16, 4, 2), hopper=Tiling(64, 32, 4, 2), b200=Tiling(64, 32, 4, 2)),
        **_WIDE_FUSION,
    },
    "fusion_backward_rows": {
        (HALF, 64): ByCard(Tiling(64, 64, 4, 3)),
        (HALF, 128): ByCard(Tiling(64, 32, 4, 3), b200=Tiling(64, 64, 4, 2)),
        (SINGLE, 64): ByCard(Tiling(64, 16, 4, 2), hopper=Tiling(64, 32, 4, 2), b200=Tiling(32, 32, 4, 2)),
        **_WIDE_FUSION,
    },
    "fusion_backward_weights": {
        (HALF, 64): ByCard(Tiling(64, 64, 4, 2), hopper=Tiling(64, 64, 4, 3), b200=Tiling(64, 64, 4, 3)),
        (HALF, 128): ByCard(Tiling(64, 32, 8, 2), b200=Tiling(64, 64, 4, 2)),
        (SINGLE, 64): ByCard(Tiling(32, 16, 4, 2), hopper=Tiling(64, 32, 4, 2)),
        **_WIDE_FUSION,
    },
    "short_attention": _SHORT_ATTENTION,
    "attention": {
        (HALF, 64): ByCard(Tiling(64, 32, 4, 2)),
        (HALF, 128): ByCard(Tiling(64, 16, 4, 2), b200=Tiling(64, 32, 4, 2)),
        **{key: tiling for key, tiling in _SHORT_ATTENTION.items() if key[0] == SINGLE},
    },
    "topk": {
        (HALF, 128): ByCard(Tiling(64, 64, 4, 3)),
        (HALF, 256): ByCard(Tiling(64, 64, 8, 1), hopper=Tiling(64, 64, 4, 3), b200=Tiling(64, 64, 4, 3)),
        (SINGLE, 64): ByCard(Tiling(32, 64, 4, 2), hopper=Tiling(64, 64, 4, 3), b200=Tiling(64, 64, 8, 2)),
        (SINGLE, 128): ByCard(Tiling(32, 64, 8, 1), hopper=Tiling(64, 64, 8, 2), b200=Tiling(64, 64, 8, 2)),
    },
}
"""By element size and by the widest rows that they serve, narrowest first."""


def find(kernels: str, x: Tensor) -> Tiling | None:
    """For rows like those of x, on its device. None if they are too wide."""
    element_size, generation = x.element_size(), (architecture(x.device) or 0) // 10
    for (size, widest), by_card in TILINGS[kernels].items():
        if size == element_size and x.shape[-1] <= widest:
            own = by_card.hopper if generation == 9 else by_card.b200 if generation in (10, 11) else None
            return own or by_card.common
    return None


def choose(kernels: str, x: Tensor) -> Tiling:
    tiling = find(kernels, x)
    assert tiling is not None, "the op's obstacle lets no wider rows through"
    return tiling


def padded_count(n_rows: int) -> int:
    return (n_rows + ROW_UNIT - 1) // ROW_UNIT * ROW_UNIT


def padded_width(dim: int) -> int:
    return max(16, 1 << (dim - 1).bit_length())


@functools.cache
def architecture(device: torch.device) -> int | None:
    """An NVIDIA card's compute capability, such as 90."""
    if device.type != "cuda" or torch.version.hip:
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor
