"""Ragged lists of item codes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

Integers = NDArray[np.integer]


@dataclass(frozen=True, eq=False)
class Sequences:
    """Sequence s is `items[offsets[s]:offsets[s + 1]]`, oldest first."""

    items: Integers
    offsets: Integers

    @classmethod
    def from_lengths(cls, items: ArrayLike, lengths: ArrayLike) -> "Sequences":
        return cls(np.asarray(items, np.int32), np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]))

    @classmethod
    def of_each(cls, items: Integers) -> "Sequences":
        """Each item as a sequence of its own."""
        return cls.from_lengths(items, np.ones(len(items), np.int64))

    @classmethod
    def joined(cls, parts: "list[Sequences]") -> "Sequences":
        items, lengths = zip(*((part.items, part.lengths) for part in parts), strict=True)
        return cls.from_lengths(np.concatenate(items), np.concatenate(lengths))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> Integers:
        return self.items[self.offsets[index] : self.offsets[index + 1]]

    @cached_property
    def lengths(self) -> Integers:
        return np.diff(self.offsets)

    def owners(self) -> Integers:
        """The sequence that each entry of `items` belongs to."""
        return np.repeat(np.arange(len(self)), self.lengths)

    def places(self) -> Integers:
        """For each entry of `items`, how many precede it in its sequence."""
        return np.arange(len(self.items)) - np.repeat(self.offsets[:-1], self.lengths)

    def is_among_first(self, counts: Integers) -> NDArray[np.bool_]:
        """For each entry of `items`, whether it is one of the first `counts[s]` of its sequence s."""
        return np.arange(len(self.items)) < np.repeat(self.offsets[:-1] + counts, self.lengths)

    def ages(self) -> Integers:
        """For each entry of `items`, how many follow it in its sequence."""
        return np.repeat(self.offsets[1:], self.lengths) - 1 - np.arange(len(self.items))

    def take(self, which: Integers, start: Integers | int = 0, stop: Integers | None = None) -> "Sequences":
        """The part [start:stop] of each chosen sequence."""
        lengths = (self.lengths[which] if stop is None else stop) - start
        shifts = self.offsets[which] + start - (np.cumsum(lengths) - lengths)
        return Sequences.from_lengths(self.items[np.repeat(shifts, lengths) + np.arange(lengths.sum())], lengths)

    def chunks(self, size: int) -> list[Integers]:
        """The sequences' positions, `size` at a time. There is always at least one chunk."""
        return np.split(np.arange(len(self)), range(size, len(self), size))

    def cut_to(self, most: int) -> "Sequences":
        """With every longer sequence cut into pieces of `most` entries. Empty sequences are dropped."""
        return Sequences(self.items, np.append(np.flatnonzero(self.places() % most == 0), len(self.items)))

    def keep(self, mask: NDArray[np.bool_]) -> "Sequences":
        """Without the entries where `mask` is false. Sequences that become empty stay."""
        return Sequences(self.items[mask], np.concatenate([[0], np.cumsum(mask)])[self.offsets])

    def recoded(self, codes: Integers) -> "Sequences":
        """With `codes[item]` for each item. Items with a negative code are dropped."""
        items = codes[self.items].astype(np.int32)
        return Sequences(items, self.offsets).keep(items >= 0)

    def pair_keys(self) -> Integers:
        """One number for each (sequence, item) pair."""
        return self.owners() << 32 | self.items

    def holds(self, lists: Integers) -> NDArray[np.bool_]:
        """Which places of `lists` [sequences, k] have an item of their own sequence. An empty place has -1."""
        return is_among(np.arange(len(lists))[:, None] << 32 | lists, self.pair_keys()) & (lists >= 0)

    def distinct(self) -> "Sequences":
        """With only the first occurrence of an item in each sequence."""
        first = np.zeros(len(self.items), bool)
        first[np.unique(self.pair_keys(), return_index=True)[1]] = True
        return self.keep(first)


def stable_order(keys: Integers) -> Integers:
    """A stable argsort. Where the position fits beside the key in 64 bits, a plain sort does it five times faster."""
    if not len(keys):
        return np.arange(0)
    bits = len(keys).bit_length()

    def fits(keys: Integers) -> bool:
        return (int(keys.max()) - int(keys.min())).bit_length() + bits <= 63

    # Whole seconds that are counted in microseconds fit after all.
    if not fits(keys) and not fits(keys := keys // np.gcd.reduce(keys)):
        return np.argsort(keys, kind="stable")
    packed = np.subtract(keys, keys.min(), dtype=np.int64)
    packed <<= bits
    packed |= np.arange(len(keys))
    packed.sort()
    return np.bitwise_and(packed, (1 << bits) - 1, out=packed)


def dense_ranks(keys: Integers) -> Integers:
    """For each key, how many distinct keys are smaller."""
    order = stable_order(keys)
    ordered, ranks = keys[order], np.zeros(len(keys), np.int64)
    ranks[order[1:]] = np.cumsum(ordered[1:] != ordered[:-1])
    return ranks


def is_among(keys: Integers, among: Integers) -> NDArray[np.bool_]:
    """`np.isin`, several times faster for keys that come roughly in order."""
    if not len(among):
        return np.zeros(keys.shape, bool)
    among = np.sort(among)
    return among.take(np.searchsorted(among, keys), mode="clip") == keys


def occurrences(keys: Integers, among: Integers) -> Integers:
    """How often each of `keys` occurs in `among`."""
    among = np.sort(among)
    return np.searchsorted(among, keys, "right") - np.searchsorted(among, keys, "left")


def core_mask(users: Integers, items: Integers, least: int) -> NDArray[np.bool_]:
    """The largest set of events in which every user and every item has `least` of them."""
    kept = np.arange(len(users))
    while least > 1:
        is_common = [np.bincount(codes)[codes] >= least for codes in (users[kept], items[kept])]
        if (stays := is_common[0] & is_common[1]).all():
            break
        kept = kept[stays]
    mask = np.zeros(len(users), bool)
    mask[kept] = True
    return mask
