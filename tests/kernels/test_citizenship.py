"""Every op and layer under the compiler, checkpointing, copying and the rest of PyTorch's machinery."""

import copy
import importlib.util
import io
import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import bipcl_kernels as bk

MATRIX = torch.rand(40, 40, generator=torch.Generator().manual_seed(0)).triu() / 9
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def few_programs(monkeypatch):
    """The interpreter runs them one by one."""
    if importlib.util.find_spec("triton"):
        monkeypatch.setattr(importlib.import_module("bipcl_kernels.propagate.kernel"), "PROGRAMS_PER_PROCESSOR", 1)


class Everything(torch.nn.Module):
    def __init__(self, backend=None):
        super().__init__()
        self.backend = backend
        self.embeddings = torch.nn.Embedding(40, 16)
        self.propagation = bk.GraphPropagation(bk.CsrGraph.from_torch(MATRIX), backend=backend)
        self.fusion = bk.IntentFusion(16, 9, backend=backend)
        self.norm = bk.AddLayerNorm(16, backend=backend)
        self.contrast = bk.InfoNCELoss(0.3, backend=backend)
        self.clip = bk.InfoNCELoss(0.1, learnable=True, symmetric=True, backend=backend)

    def forward(self, rows, noise):
        table, backend = self.embeddings.weight, self.backend
        views = bk.perturb(self.propagation(table, rows), 0.5, noise=noise, backend=backend)
        offsets = torch.arange(4, device=rows.device) * rows.shape[0] // 4
        q, k = views.unflatten(2, (2, 8))
        attended = bk.ragged_attention(q, k, q, offsets, 800, backend=backend).flatten(1)
        h, z = self.fusion(torch.stack(self.norm(attended, views[1])))
        losses = [
            self.contrast(h, z, rows % 4 > 0).sum(),
            self.clip(h[0], h[1], negatives=z[0], ids=rows, negative_ids=rows + 1),
            self.clip(h[0], z[1]),
            bk.nt_xent(h[0], h[1], valid=rows % 4 > 0, backend=backend),
            bk.linear_cross_entropy(
                h, table, rows.expand(2, -1), linear_bias=table[:, 0], label_smoothing=0.1, backend=backend
            ),
            bk.sampled_softmax(
                h[0],
                z[1],
                self.propagation(table),
                positive_ids=rows,
                negative_ids=torch.arange(40, device=rows.device),
                backend=backend,
            ),
            bk.sampled_softmax(h[0], h[1], z.transpose(0, 1), 0.5, reduction="none", backend=backend).square().mean(),
        ]
        return torch.stack(losses), bk.topk_scores(h[0], table, 3, exclude=(rows * 0, rows), backend=backend)[0]


def make_inputs(size=12, device="cpu"):
    return torch.randint(40, (size,), device=device), torch.randn(2, size, 16, device=device)


def outcome(model, inputs, call=None):
    losses, best = (model if call is None else call)(*inputs)
    model.zero_grad()
    losses.sum().backward()
    return [losses, best, *(weight.grad for weight in model.parameters())]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def assert_compiles_once(model, device, compiler):
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=compiler)
    for size, stance in ((12, "default"), (7, "fail_on_recompile"), (70, "fail_on_recompile")):
        inputs = make_inputs(size, device)
        with torch.compiler.set_stance(stance):
            assert_close(outcome(model, inputs, compiled), outcome(model, inputs))


def test_one_graph_serves_every_size(target):
    assert_compiles_once(Everything(target.backend).to(target.device), target.device, "aot_eager")


@pytest.mark.parametrize("device", DEVICES)
def test_inductor(device):
    assert_compiles_once(Everything().to(device), device, "inductor")


@pytest.mark.parametrize("device", DEVICES)
def test_compiled_under_autocast_and_without_gradients(device):
    torch.compiler.reset()
    model, inputs = Everything().to(device), make_inputs(device=device)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.autocast(device, torch.bfloat16):
        losses = compiled(*inputs)[0]
    losses.sum().backward()
    torch.testing.assert_close(losses, model(*inputs)[0], rtol=0.02, atol=0)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_close(compiled(*inputs), model(*inputs))
            assert torch.compile(bk.perturb, fullgraph=True, backend="aot_eager")(inputs[1]).std(0).min() > 0


def test_compiled_code_keeps_the_transpose_and_checks_rows():
    layer, x = copy.deepcopy(Everything().propagation), torch.randn(40, 4, requires_grad=True)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    compiled(x).sum().backward()
    assert "transposed" in vars(layer.graph)
    with pytest.raises(IndexError, match="rows must lie in"):
        compiled(x, torch.tensor([1, 40]))


class RecordOperators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "bipcl":
            self.calls.append((func, args))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_opcheck_on_every_call_that_the_compiler_makes(target, dtype, monkeypatch):
    model, inputs = Everything(target.backend).to(target.device, dtype), make_inputs(5, target.device)
    with monkeypatch.context() as patch, RecordOperators() as record:
        patch.setattr(torch.compiler, "is_compiling", lambda: True)
        outcome(model, inputs)
    assert len({operator for operator, _ in record.calls}) == 19
    for operator, arguments in record.calls:
        trains = not operator.name().endswith(("backward", "topk_scores"))
        arguments = torch.utils._pytree.tree_map_only(torch.Tensor, torch.detach, arguments)
        arguments[0].requires_grad_() if trains else None
        torch.library.opcheck(operator, arguments, atol=1e-5, rtol=max(1e-5, torch.finfo(dtype).eps))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(target, reentrant):
    model, (rows, noise) = Everything(target.backend).to(target.device), make_inputs(device=target.device)
    inputs = (rows, noise.requires_grad_())
    assert_close(
        outcome(model, inputs, lambda *xs: checkpoint(model, *xs, use_reentrant=reentrant)), outcome(model, inputs)
    )


def test_training_after_inference_mode(target):
    model, inputs = Everything(target.backend).to(target.device), make_inputs(device=target.device)
    expected = outcome(copy.deepcopy(model), inputs)
    with torch.inference_mode():
        assert_close(model(*inputs)[0], expected[0])
    assert_close(outcome(model, inputs), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_copies_pickles_casts_and_the_meta_device(device):
    model, inputs, file = Everything().to(device), make_inputs(device=device), io.BytesIO()
    expected = outcome(model, inputs)
    torch.save(model, file)
    file.seek(0)
    with torch.device("meta"):
        skeletons = [Everything(), copy.deepcopy(model).to("meta")]
    for skeleton in skeletons:
        shapes = [x.shape for x in outcome(skeleton, [x.to("meta") for x in inputs])]
        assert shapes == [x.shape for x in expected]
        skeleton.to_empty(device=device).load_state_dict(model.state_dict())
    for twin in (
        *skeletons,
        torch.load(file, weights_only=False),
        copy.deepcopy(model).cpu().double().float().to(device),
    ):
        assert_close(outcome(twin, inputs), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_deterministic_mode_repeats_bit_for_bit(device):
    model, inputs = Everything().to(device), make_inputs(3000, device)
    torch.use_deterministic_algorithms(True)
    try:
        torch.testing.assert_close(outcome(model, inputs), outcome(model, inputs), rtol=0, atol=0)
    finally:
        torch.use_deterministic_algorithms(False)


def test_second_order_gradients_match_finite_differences():
    graph, x, noise = bk.CsrGraph.from_torch(MATRIX), torch.randn(40, 2).double().requires_grad_(), torch.randn(2, 3, 2)
    rows = torch.tensor([3, 0, 3])
    assert torch.autograd.gradgradcheck(lambda x: bk.perturb(bk.propagate(graph, x, 2, rows), noise=noise).square(), x)
    assert torch.autograd.gradgradcheck(lambda x: bk.intent_fusion(x, x[:5].T, x[5:9]), x)


def test_a_loss_may_be_changed_in_place(target):
    a, b = torch.randn(2, 5, 16, device=target.device)
    loss = bk.info_nce(a.requires_grad_(), b, backend=target.backend)
    (expected,) = torch.autograd.grad(loss, a, retain_graph=True)
    loss *= 3
    assert_close(torch.autograd.grad(loss, a)[0], 3 * expected)


def test_importing_loads_nothing_of_the_recommender():
    code = "import sys, bipcl_kernels; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "bipcl_kernels" in loaded and not {"bipcl", "pandas", "scipy", "duckdb", "triton"} & set(loaded)


def test_the_import_survives_a_torch_without_its_private_names():
    code = """
import torch, torch.utils._python_dispatch as dispatch
del torch._assert_async, torch.cpu._is_avx512_bf16_supported, dispatch.TorchDispatchMode
import bipcl, bipcl.training.capture, bipcl_kernels as bk
assert bk.compat.assert_on_device is bk.compat.STAND_INS["assert_on_device"]
bk.IntentFusion(8, 3)(torch.ones(2, 8))[0].sum().backward()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_ops_that_wait_or_cache_stay_out_of_the_compilers_cuda_graphs():
    operators = torch.ops.bipcl
    for unsafe in (operators.propagate, operators.propagate_backward, operators.topk_scores):
        assert torch.Tag.cudagraph_unsafe in unsafe.default.tags
    assert torch.Tag.cudagraph_unsafe not in operators.info_nce.default.tags


def test_the_graph_layer_can_skip_the_check_that_waits(monkeypatch):
    monkeypatch.setattr(importlib.import_module("bipcl_kernels.propagate"), "check_range", lambda *_: 1 / 0)
    graph, x, rows = bk.CsrGraph.from_torch(MATRIX), torch.ones(40, 2), torch.arange(3)
    assert bk.GraphPropagation(graph, check_rows=False)(x, rows).shape == (3, 2)
    with pytest.raises(ZeroDivisionError):
        bk.GraphPropagation(graph)(x, rows)
