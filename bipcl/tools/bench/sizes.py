"""The sizes that a user can give each op's benchmark. `bipcl bench --help` shows them, so this imports no torch."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...errors import InputError

LOGS = ("beauty", "yelp", "retailrocket", "gowalla", "books")


def _count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) < 2**31:
        raise ValueError("a whole number from 1 to 2^31 - 1")
    return int(text)


def _probability(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or float(text) >= 1:
        raise ValueError("a number from 0 to below 1, such as 0.2")
    return float(text)


def _one_of(*choices: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return text.lower()

    return read


def _flag(text: str) -> bool:
    return _one_of("true", "false")(text) == "true"


class SizeName(NamedTuple):
    default: Any
    """With None, the size is passed to the case only if the user gives it."""
    meaning: str
    read: Callable[[str], Any] = _count
    """Raises a ValueError that says what the value must be."""


def _width(default: int = 64) -> SizeName:
    return SizeName(default, "features")


SIZE_NAMES: dict[str, dict[str, SizeName]] = {
    "intent_fusion": {"n": SizeName(4096, "rows"), "d": _width(), "k": SizeName(256, "prototypes")},
    "info_nce": {"n": SizeName(4096, "pairs"), "d": _width(128), "groups": SizeName(None, "separate batches")},
    "clip": {"n": SizeName(1024, "pairs"), "d": _width(512)},
    "nt_xent": {"n": SizeName(1024, "pairs of views"), "d": _width(128)},
    "linear_cross_entropy": {"n": SizeName(1024, "rows"), "classes": SizeName(10_000, "logits a row"), "d": _width()},
    "sampled_softmax": {"n": SizeName(4096, "queries"), "m": SizeName(1024, "shared negatives"), "d": _width()},
    "supervised_contrastive": {"n": SizeName(1024, "rows"), "d": _width(128), "labels": SizeName(100, "classes")},
    "indexed_scores": {
        "n": SizeName(4096, "queries"),
        "m": SizeName(64, "ids a query"),
        "items": SizeName(10_000, "rows of the table"),
        "d": _width(),
    },
    "propagate": {
        "nodes": SizeName(20_000, "of a random graph"),
        "degree": SizeName(20, "edges a node"),
        "d": _width(),
        "hops": SizeName(None, "2 if left out"),
        "rows": SizeName(None, "how many rows to return; all if left out"),
        "graph": SizeName(None, f"in place of nodes and degree, a generated log: {', '.join(LOGS)}", _one_of(*LOGS)),
    },
    "ragged_attention": {
        "batch": SizeName(128, "sequences"),
        "lengths": SizeName("uniform", "or full, or a generated log such as beauty", _one_of("uniform", "full", *LOGS)),
        "longest": SizeName(100, "tokens"),
        "heads": SizeName(4, "attention heads"),
        "e": SizeName(16, "features a head"),
        "causal": SizeName(None, "true or false; false if left out", _flag),
        "dropout": SizeName(None, "0 if left out", _probability),
    },
    "add_layer_norm": {"n": SizeName(4096, "rows"), "d": _width(), "dropout": SizeName(0.2, "rate", _probability)},
    "perturb": {"n": SizeName(4096, "rows"), "d": _width()},
    "topk_scores": {
        "n": SizeName(512, "queries"),
        "items": SizeName(50_000, "rows of the catalogue"),
        "k": SizeName(20, "items a list"),
        "d": _width(),
    },
}


def describe_sizes(op: str) -> str:
    """As in "n=4096 (rows), d=64 (features)"."""
    return ", ".join(
        f"{name} ({size.meaning})" if size.default is None else f"{name}={size.default} ({size.meaning})"
        for name, size in SIZE_NAMES[op].items()
    )


def own_sizes(op: str, words: Sequence[str]) -> list[dict[str, Any]]:
    """Every combination of the values in words such as "n=1024,4096". Sizes that are left out take their defaults."""
    given = _read(op, words)
    values = {name: [size.default] for name, size in SIZE_NAMES[op].items() if size.default is not None} | given
    if "graph" in given:
        if given.keys() & {"nodes", "degree"}:
            raise _wrong_size(op, "Give either graph, or nodes and degree")
        del values["nodes"], values["degree"]
    elif op == "propagate" and max(values["degree"]) > min(values["nodes"]):
        raise _wrong_size(op, f"A graph of {min(values['nodes'])} nodes cannot have degree {max(values['degree'])}")
    return [dict(zip(values, chosen, strict=True)) for chosen in itertools.product(*values.values())]


def _read(op: str, words: Sequence[str]) -> dict[str, list[Any]]:
    given = {}
    for word in words:
        name, equals, texts = word.partition("=")
        if not equals:
            raise _wrong_size(op, f"--size takes NAME=VALUE, got {word!r}")
        if name not in SIZE_NAMES[op]:
            raise _wrong_size(op, f"Unknown size {name!r}")
        if name in given:
            raise _wrong_size(op, f"{name} is given twice; write several values as {name}=A,B")
        try:
            given[name] = list(dict.fromkeys(SIZE_NAMES[op][name].read(text) for text in texts.split(",")))
        except ValueError as error:
            raise _wrong_size(op, f"{name} must be {error}, got {texts!r}") from error
    return given


def _wrong_size(op: str, problem: str) -> InputError:
    return InputError(f"{problem}.\nThe sizes of {op}, with their defaults: {describe_sizes(op)}.")
