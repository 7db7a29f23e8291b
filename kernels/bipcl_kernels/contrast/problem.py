"""What a contrast needs besides its queries and keys."""

import math
from typing import NamedTuple

from torch import Tensor

from ..precision import SAFE_EXPONENT

SMALLEST_NORM = 1e-12
"""Shorter rows count as zero: they have cosine 0 with everything and get no gradient."""


class Problem(NamedTuple):
    temperature: float
    normalize: bool = False
    """Scale queries and keys to unit length first."""
    first_negative: int = 0
    ids: Tensor | None = None
    """Contiguous integers [G, M]. Without them, a key's id is its position."""
    valid: Tensor | None = None
    """Contiguous booleans [G, M], with `normalize` only. Query i is valid if key i is; otherwise its loss is 0."""

    @property
    def is_bounded(self) -> bool:
        """Whether the logits can be exponentiated as they are."""
        return self.normalize and math.log2(math.e) / self.temperature <= SAFE_EXPONENT
