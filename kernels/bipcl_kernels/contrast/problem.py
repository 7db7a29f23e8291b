"""What a contrast needs besides its queries and keys."""

import math
from typing import NamedTuple

from torch import Tensor

from ..precision import SAFE_EXPONENT

SMALLEST_NORM = 1e-12
"""Shorter rows count as zero: they have cosine 0 with everything and get no gradient."""


class Problem(NamedTuple):
    ids: Tensor | None
    """Integers [G, M]. Without them, a key's id is its position."""
    valid: Tensor | None
    """Booleans [G, M]. Query i is valid if key i is, or its loss is 0. Without `normalize`, invalid rows must be 0."""
    temperature: float
    normalize: bool
    """Scale queries and keys to unit length first."""
    first_negative: int

    @property
    def is_bounded(self) -> bool:
        """Whether the logits can be exponentiated as they are."""
        return self.normalize and math.log2(math.e) / self.temperature <= SAFE_EXPONENT
