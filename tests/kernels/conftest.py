import importlib

import pytest
import torch

from bipcl_kernels import cross_entropy, precision, products, tilings
from bipcl_kernels.cross_entropy.fallback import one_way, softmax, two_way
from bipcl_kernels.intent_fusion import fallback as fusion_fallback
from tests.support.ops import Target, poison_fresh_memory


def as_if_medium(monkeypatch):
    monkeypatch.setattr(cross_entropy, "FORMULA_WORK", 0)
    monkeypatch.setattr(cross_entropy, "FORMULA_QUERIES", 1)


def as_if_large(monkeypatch):
    """Small inputs take the fallbacks' ways for large ones."""
    as_if_medium(monkeypatch)
    monkeypatch.setattr(importlib.import_module("bipcl_kernels.add_layer_norm"), "AUTOGRAD_ELEMENTS", -1)
    monkeypatch.setattr(importlib.import_module("bipcl_kernels.indexed_scores"), "FORMULA_ELEMENTS", -1)
    monkeypatch.setattr(products, "ONEDNN_MIN_WORK", 1)
    monkeypatch.setattr(softmax, "DENSE_ID_ELEMENTS", 0)
    for name in ("KEPT_ELEMENTS", "KEPT_PER_INPUT_ELEMENT"):
        monkeypatch.setattr(two_way, name, 0)
    for name in ("CHUNK_ELEMENTS", "GPU_CHUNK_ELEMENTS"):
        monkeypatch.setattr(fusion_fallback, name, 0)
    monkeypatch.setattr(fusion_fallback, "MIN_CHUNK_ROWS", 64)
    monkeypatch.setattr(one_way, "TILE_ELEMENTS", 4000)
    monkeypatch.setattr(one_way, "GPU_ELEMENTS", 4000)
    monkeypatch.setattr(two_way, "TILE_SIDE", 50)
    monkeypatch.setattr(two_way, "GPU_TILE_SIDE", 50)


def as_if_on_gpu(monkeypatch):
    """The losses' fallback without what only a CPU can afford to ask."""
    as_if_medium(monkeypatch)
    monkeypatch.setattr(one_way, "SKIPS_PADDING", False)
    monkeypatch.setattr(precision, "SAFE_EXPONENT", -1)


def as_if_wide(monkeypatch):
    monkeypatch.setitem(tilings.TILINGS, "softmax", {})


def as_if_wide_and_large(monkeypatch):
    as_if_wide(monkeypatch)
    monkeypatch.setattr("bipcl_kernels.cross_entropy.kernel.wide.BLOCK_ELEMENTS", 0)
    monkeypatch.setattr("bipcl_kernels.cross_entropy.kernel.wide.MIN_BLOCK_SIDE", 60)


def param(name, device, backend, adjust=None):
    marks = pytest.mark.gpu if device == "cuda" else pytest.mark.interpreter if backend == "triton" else ()
    return pytest.param((Target(device, backend), adjust), id=name, marks=marks)


TARGETS = [
    param("cpu-torch-small", "cpu", "torch"),
    param("cpu-torch", "cpu", "torch", as_if_large),
    param("interpreter", "cpu", "triton"),
    param("cuda-torch", "cuda", "torch", as_if_large),
    param("cuda-triton", "cuda", "triton"),
]
LOSS_TARGETS = [
    param("cpu-torch-medium", "cpu", "torch", as_if_medium),
    param("cpu-torch-shifted", "cpu", "torch", as_if_on_gpu),
    param("cuda-torch-medium", "cuda", "torch"),
    param("interpreter-wide", "cpu", "triton", as_if_wide),
    param("interpreter-blocks", "cpu", "triton", as_if_wide_and_large),
    param("cuda-wide", "cuda", "triton", as_if_wide),
    param("cuda-blocks", "cuda", "triton", as_if_wide_and_large),
]


# torch looks its factory functions up once, for `with torch.device(...)`. It must not find a poisoned one.
with torch.device("cpu"):
    torch.empty(0)


def prepare(request, monkeypatch):
    target, adjust = request.param
    if adjust:
        adjust(monkeypatch)
    poison_fresh_memory(monkeypatch)
    return target


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch):
    """Where an op runs. Fresh memory is filled with NaN, so that an element left unwritten shows."""
    return prepare(request, monkeypatch)


@pytest.fixture(params=TARGETS + LOSS_TARGETS)
def loss_target(request, monkeypatch):
    """The same, with the losses' ways for medium sizes and for wide rows too."""
    return prepare(request, monkeypatch)
