"""The two contrastive views of a batch."""

from dataclasses import dataclass

from torch import Tensor

import bipcl_kernels as bk

from .structure import Structure


@dataclass
class Views:
    """The paper's own: noise on the structure rows. Its rivals, in augmentations.py, override these methods."""

    structure: Structure
    epsilon: float
    noise: Tensor | None
    """[2, items, d]: it stands in for the random draw."""

    def rows(self, clean: Tensor, items: Tensor) -> list[Tensor]:
        """The first view's rows for `items` and then the second's, in parts. `clean` has their unchanged rows."""
        noise = None if self.noise is None else self.noise[:, items]
        return [bk.perturb(clean, self.epsilon, noise=noise).flatten(0, 1)]  # (14)

    def histories(self, slots: Tensor, present: Tensor, first_slot: int) -> tuple[Tensor, Tensor]:
        """A view of histories [B, T], as places in a table in which the view's own rows begin at `first_slot`."""
        return slots + first_slot, present

    def windows(self, slots: Tensor, offsets: Tensor) -> Tensor:
        """A view of windows' tokens, whose positions must stay where they are."""
        return slots
