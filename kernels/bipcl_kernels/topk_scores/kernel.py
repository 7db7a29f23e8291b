"""Top-k in Triton, for queries [N, d] and items [V, d]. The [N, V] scores never reach memory.

The items are divided into groups, and the product's kernel keeps only each group's best score. The best k items lie
in the best k groups, so only those are scored again. A group is a column of successive tiles, so that its maximum
is taken element by element, with no exchange between threads.

A pair that is excluded or has terms added is *special*. The product leaves it out, by a bit in its group's word, and
it is scored on its own. Special pairs are found by their sorted keys, query · V + item.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import tilings
from ..launch import Launch, Launcher, Pointer, kernel, null, pointers_to
from ..tiles import block_of, ceil_div, if_given, is_given, load_optional, load_tile, matmul_options, padded_width
from .fallback import ForwardOnly
from .inputs import Inputs, check_pairs

MAX_GROUP_SIZE = 32
"""A word has a bit for each item of a group."""
MAX_STRIP_GROUPS = 1 << 25
"""How many groups' maxima are held at a time."""
GROUP_COLUMNS = tl.constexpr(64)
GATHERED_ELEMENTS = 4096
TENSORS = ("queries", "items", "bias", "keys", "terms", "bits", "maxima", "groups", "scores", "candidates")


@triton.jit
def _total_term(
    keys_ptr: tl.tensor, terms_ptr: tl.tensor, first: tl.tensor, mask: tl.tensor, n_keys: tl.tensor
) -> tl.tensor:
    """The sum of the terms whose keys equal the one at `first`. It is -inf if one of them is an exclusion."""
    key = tl.load(keys_ptr + first, mask, other=-1)
    total = tl.zeros(first.shape, tl.float32)
    while tl.max(mask.to(tl.int32)) > 0:
        term = tl.load(terms_ptr + first, mask, other=0.0)
        total = tl.where((term == -float("inf")) | (total == -float("inf")), -float("inf"), total + term)
        first += 1
        mask &= tl.load(keys_ptr + first, mask & (first < n_keys), other=-2) == key
    return total


@triton.jit
def _with_term(scores: tl.tensor, term: tl.tensor) -> tl.tensor:
    return tl.where(term == -float("inf"), term, scores + term)  # An exclusion also hides an inf or a NaN.


@kernel
def topk_specials(
    queries_ptr: tl.tensor,
    items_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    terms_ptr: tl.tensor,
    bits_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    n_keys: tl.int64,
    first_query: tl.int64,
    n_queries: tl.int32,
    n_items: tl.int64,
    n_groups: tl.int64,
    group_size: tl.int32,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """A program owns BLOCK_ROWS keys. Each special pair sets its bit, and offers its score as its group's maximum."""
    places = block_of(tl.program_id(0), BLOCK_ROWS)
    keys = tl.load(keys_ptr + places, places < n_keys, other=0)
    is_first = (places < n_keys) & (keys != tl.load(keys_ptr + places - 1, (places > 0) & (places < n_keys), other=-1))
    queries, items = keys // n_items - first_query, keys % n_items
    is_first &= (queries >= 0) & (queries < n_queries)

    term = _total_term(keys_ptr, terms_ptr, places, is_first, n_keys)
    is_scored, features = is_first & (term != -float("inf")), tl.arange(0, BLOCK_D)
    products = load_tile(queries_ptr, first_query + queries, is_scored, features, DIM).to(tl.float32)
    products *= load_tile(items_ptr, items, is_scored, features, DIM).to(tl.float32)  # [BLOCK_ROWS, BLOCK_D]
    scores = tl.sum(products, 1) + load_optional(bias_ptr, items, is_scored, 0.0).to(tl.float32) + term

    tile = items // GROUP_COLUMNS
    slots = queries * n_groups + tile // group_size * GROUP_COLUMNS + items % GROUP_COLUMNS
    tl.atomic_or(bits_ptr + slots, (1 << (tile % group_size)).to(tl.int32), is_first, sem="relaxed")
    tl.atomic_max(maxima_ptr + slots, tl.where(scores == scores, scores, float("inf")), is_scored, sem="relaxed")


@kernel
def topk_group_maxima(
    queries_ptr: tl.tensor,
    items_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    bits_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    first_query: tl.int64,
    n_queries: tl.int32,
    n_items: tl.int64,
    n_groups: tl.int64,
    group_size: tl.int32,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program owns BLOCK_M queries and GROUP_COLUMNS groups, whose items are `group_size` successive tiles.

    Neighbouring programs share their items, so that those are read from memory once.
    """
    query_blocks = tl.cdiv(n_queries, BLOCK_M)
    rows, chunk = block_of(tl.program_id(0) % query_blocks, BLOCK_M), tl.program_id(0) // query_blocks
    is_row, features = rows < n_queries, tl.arange(0, BLOCK_D)
    queries = load_tile(queries_ptr, first_query + rows, is_row, features, DIM)  # [BLOCK_M, BLOCK_D]
    slots = rows[:, None] * (n_groups // GROUP_COLUMNS * GROUP_COLUMNS) + block_of(chunk, GROUP_COLUMNS)[None, :]

    has_specials = if_given(bits_ptr, is_row[:, None])
    bits = tl.load(bits_ptr + slots, has_specials, other=0)
    best = tl.load(maxima_ptr + slots, has_specials, other=-float("inf"))
    for member in tl.range(group_size, num_stages=STAGES):
        items = block_of(chunk * group_size + member, GROUP_COLUMNS)
        tile = load_tile(items_ptr, items, items < n_items, features, DIM)  # [GROUP_COLUMNS, BLOCK_D]
        scores = tl.dot(queries, tl.trans(tile), input_precision=PRECISION)  # [BLOCK_M, GROUP_COLUMNS]
        scores += load_optional(bias_ptr, items, items < n_items, 0.0).to(tl.float32)[None, :]
        counts = (items < n_items)[None, :] & ((bits & (tl.full([], 1, tl.int32) << member)) == 0)
        best = tl.maximum(best, tl.where(counts, scores, -float("inf")), propagate_nan=tl.PropagateNan.ALL)
    tl.store(maxima_ptr + slots, best, is_row[:, None])


@kernel
def topk_rescore(
    queries_ptr: tl.tensor,
    items_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    terms_ptr: tl.tensor,
    bits_ptr: tl.tensor,
    groups_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    candidates_ptr: tl.tensor,
    n_keys: tl.int64,
    search_steps: tl.int32,
    first_query: tl.int64,
    n_items: tl.int64,
    n_groups: tl.int64,
    group_size: tl.int32,
    n_best_groups: tl.int32,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """A program owns BLOCK_ROWS items of one query's best groups. It writes their scores, and the items or -1."""
    n_candidates = n_best_groups * group_size
    blocks = tl.cdiv(n_candidates, BLOCK_ROWS)
    query = (tl.program_id(0) // blocks).to(tl.int64)
    places = tl.program_id(0) % blocks * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    is_place, member = places < n_candidates, places % group_size
    groups = tl.load(groups_ptr + query * n_best_groups + places // group_size, is_place, other=0)
    items = (groups // GROUP_COLUMNS * group_size + member) * GROUP_COLUMNS + groups % GROUP_COLUMNS
    is_item, features = is_place & (items < n_items), tl.arange(0, BLOCK_D)

    own = tl.load(queries_ptr + (first_query + query) * DIM + features, features < DIM, other=0.0).to(tl.float32)
    scores = tl.sum(load_tile(items_ptr, items, is_item, features, DIM).to(tl.float32) * own[None, :], 1)
    scores += load_optional(bias_ptr, items, is_item, 0.0).to(tl.float32)
    if is_given(bits_ptr):
        is_special = (tl.load(bits_ptr + query * n_groups + groups, is_item, other=0) >> member) & 1 != 0
        if tl.max(is_special.to(tl.int32)) > 0:
            keys = (first_query + query) * n_items + items
            first = tl.zeros([BLOCK_ROWS], tl.int64)
            for step in range(search_steps):  # Counts the smaller keys, bit by bit.
                count = first + (tl.full([], 1, tl.int64) << (search_steps - 1 - step))
                is_smaller = tl.load(keys_ptr + count - 1, is_special & (count <= n_keys), other=keys) < keys
                first = tl.where(is_smaller, count, first)
            scores = _with_term(scores, _total_term(keys_ptr, terms_ptr, first, is_special, n_keys))

    scores = tl.where(is_item, scores, -float("inf"))
    tl.store(scores_ptr + query * n_candidates + places, scores, is_place)
    tl.store(candidates_ptr + query * n_candidates + places, tl.where(scores == -float("inf"), -1, items), is_place)


class KernelPlan(ForwardOnly):
    def __init__(self, inputs: Inputs, k: int) -> None:
        queries, (n_items, dim) = inputs.queries, inputs.items.shape
        self.k, self.device = k, queries.device
        self.n_keys = sum(x.numel() for x in (inputs.excluded_items, inputs.added_items) if x is not None)
        group_size = max(1, min(math.isqrt(n_items // k), MAX_GROUP_SIZE))
        self.chunks = ceil_div(n_items, group_size * GROUP_COLUMNS.value)
        self.n_groups = self.chunks * GROUP_COLUMNS.value
        self.n_best_groups = min(k, self.n_groups)
        self.n_candidates = self.n_best_groups * group_size

        def pointer(name: str, dtype: torch.dtype, is_present: Any = True) -> dict[str, Pointer]:
            return {f"{name}_ptr": Pointer(name, dtype) if is_present else null(dtype)}

        tiling = tilings.choose("topk", queries)
        self.arguments: dict[str, Any] = matmul_options(queries, tiling) | {
            "queries_ptr": pointers_to(inputs).queries,
            "items_ptr": pointers_to(inputs).items,
            "bias_ptr": pointers_to(inputs).bias or null(torch.float32),
            **pointer("keys", torch.int64, self.n_keys),
            **pointer("terms", torch.float32, self.n_keys),
            **pointer("bits", torch.int32, self.n_keys),
            **pointer("maxima", torch.float32),
            **pointer("groups", torch.int64),
            **pointer("scores", torch.float32),
            **pointer("candidates", torch.int64),
            "n_keys": self.n_keys,
            "search_steps": self.n_keys.bit_length(),
            "n_items": n_items,
            "n_groups": self.n_groups,
            "group_size": group_size,
            "n_best_groups": self.n_best_groups,
            "BLOCK_ROWS": GATHERED_ELEMENTS // padded_width(dim),
        }
        if self.arguments["PRECISION"] == "tf32":  # Its errors could leave a best item's group out.
            self.arguments["PRECISION"] = "bf16x6"
        height = max(1, MAX_STRIP_GROUPS // max(self.n_groups, self.n_candidates))
        self.strips = [
            self._strip(first, min(height, len(queries) - first)) for first in range(0, len(queries), height)
        ]

    def _strip(self, first_query: int, n_queries: int) -> tuple[int, Launcher, Launcher]:
        arguments: dict[str, Any] = self.arguments | {"first_query": first_query, "n_queries": n_queries}
        rows = arguments["BLOCK_ROWS"]
        maxima = [
            Launch(topk_specials, (ceil_div(self.n_keys, rows),), arguments),
            Launch(topk_group_maxima, (ceil_div(n_queries, arguments["BLOCK_M"]) * self.chunks,), arguments),
        ]
        rescore = [Launch(topk_rescore, (n_queries * ceil_div(self.n_candidates, rows),), arguments)]
        return (
            n_queries,
            Launcher(self.device, TENSORS, maxima, upcoming=rescore),
            Launcher(self.device, TENSORS, rescore),
        )

    def forward(self, inputs: Inputs) -> Sequence[Tensor]:
        check_pairs(inputs)
        keys, terms = _special_pairs(inputs) if self.n_keys else (None, None)
        shared = inputs.queries, inputs.items, inputs.bias, keys, terms
        lists = []
        for n_queries, launch_maxima, launch_rescore in self.strips:
            maxima = torch.empty((n_queries, self.n_groups), dtype=torch.float32, device=self.device)
            bits = None
            if self.n_keys:
                bits = torch.zeros_like(maxima.fill_(-math.inf), dtype=torch.int32)
            launch_maxima(*shared, bits, maxima, None, None, None)
            groups = maxima.topk(self.n_best_groups, sorted=False).indices

            scores = maxima.new_empty((n_queries, self.n_candidates))
            candidates = torch.empty_like(scores, dtype=torch.int64)
            launch_rescore(*shared, bits, maxima, groups, scores, candidates)
            best, places = scores.topk(self.k)
            lists.append((best, candidates.gather(1, places)))
        return lists[0] if len(lists) == 1 else [torch.cat(parts) for parts in zip(*lists, strict=True)]


def _special_pairs(inputs: Inputs) -> tuple[Tensor, Tensor]:
    """Their keys in order, and a term for each: -inf for an exclusion."""
    keys, terms, n_items = [], [], len(inputs.items)
    if inputs.exclude is not None:
        queries, items = inputs.exclude
        keys.append(items.add(queries.long(), alpha=n_items))
        terms.append(torch.full_like(items, -math.inf, dtype=torch.float32))
    if inputs.add is not None:
        queries, items, values = inputs.add
        keys.append(items.add((queries if items.ndim == 1 else queries[:, None]).long(), alpha=n_items).flatten())
        terms.append(values.float().flatten())
    ordered, order = (keys[0] if len(keys) == 1 else torch.cat(keys)).sort(stable=True)
    return ordered, terms[0] if inputs.add is None else torch.cat(terms)[order]
