"""Items' text as TF-IDF vectors, in any language."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse
from scipy.sparse import csr_array

from .sequences import Integers

MOST_CHARACTERS = 1000
"""Of a cell."""
UNSPACED = r"([\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]\p{M}*)"
"""In scripts without spaces each character counts as a word, so that pairs of words are pairs of characters."""


class Terms(NamedTuple):
    """Each occurrence of a word or of a pair of words."""

    rows: Integers
    terms: Integers


def word_vectors(columns: list[Any], n_rows: int, has_pairs: bool) -> csr_array:
    """[rows, terms]. A row has the length 1 or 0, before the terms that no other row has are left out."""
    if not columns:
        return csr_array((n_rows, 0), dtype=np.float32)
    matrix = scipy.sparse.hstack([_incidence(_terms(column, has_pairs), n_rows) for column in columns], format="csr")
    rows_with_term = np.bincount(matrix.indices, minlength=matrix.shape[1])
    rarities = np.log((1 + n_rows) / (0.5 + rows_with_term), dtype=np.float32)
    matrix.data = (1 + np.log(matrix.data)) * rarities[matrix.indices]
    matrix.data /= np.repeat(np.sqrt(matrix.power(2).sum(1)), np.diff(matrix.indptr))
    return matrix[:, rows_with_term > 1]


def _terms(column: Any, has_pairs: bool) -> Terms:
    """Pairs are always taken where a script has no spaces, since single characters say little."""
    lists = _words(column)
    encoded = pc.list_flatten(lists).dictionary_encode().combine_chunks()
    rows, words = pc.list_parent_indices(lists).to_numpy(), encoded.indices.to_numpy().astype(np.int64)
    n_words = len(encoded.dictionary)
    is_paired = pc.match_substring_regex(encoded.dictionary, UNSPACED).to_numpy(zero_copy_only=False) | has_pairs
    is_word = pc.not_equal(encoded.dictionary, "").to_numpy(zero_copy_only=False)[words]
    rows, words = rows[is_word], words[is_word]
    starts = np.flatnonzero((rows[:-1] == rows[1:]) & is_paired[words[:-1]])
    pairs = pa.array(words[starts] * n_words + words[starts + 1]).dictionary_encode().indices.to_numpy()
    return Terms(np.append(rows, rows[starts]), np.append(words, n_words + pairs))


def _words(column: Any) -> Any:
    """Without markup, letter case, or the accents of Latin, Greek and Cyrillic letters."""
    texts = pc.replace_substring_regex(column.fill_null(""), r"</?[a-zA-Z][^<>]*>|&#?\w+;|[™®©]", " ")
    texts = pc.utf8_lower(pc.utf8_normalize(pc.utf8_slice_codeunits(texts, 0, MOST_CHARACTERS), "NFKD"))
    texts = pc.replace_substring_regex(texts, r"[\x{300}-\x{36f}'’]", "")
    texts = pc.replace_substring_regex(texts, UNSPACED, r" \1 ")
    return pc.split_pattern_regex(texts, r"[^\p{L}\p{N}\p{M}]+")


def _incidence(found: Terms, n_rows: int) -> csr_array:
    places = (found.rows.astype(np.int32), found.terms.astype(np.int32))
    return csr_array((np.ones(len(found.rows), np.float32), places), (n_rows, found.terms.max(initial=0) + 1))
