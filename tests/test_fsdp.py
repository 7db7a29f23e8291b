"""The layers under FSDP2, on two gloo processes on loopback. torchrun runs this file."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import bipcl_kernels as bk
from bipcl import distributed
from tests.support.ops import relative_error
from tests.test_two_ranks import pytestmark as needs_loopback
from tests.test_two_ranks import torchrun

# The sizes of the parameters are odd, so that the two shards differ.
DIM, CLASSES, NODES, ROWS = 15, 21, 31, 12
TEMPERATURE_LAYERS = [bk.InfoNCELoss, bk.NTXentLoss, bk.SampledSoftmaxLoss]


def squares(outputs):
    return sum(output.float().square().mean() for output in outputs)


CASES = {
    "IntentFusion": (lambda: bk.IntentFusion(DIM, 7), lambda layer, x, rows: squares(layer(x[rows]))),
    "AddLayerNorm": (lambda: bk.AddLayerNorm(DIM), lambda layer, x, rows: squares(layer(x[rows], x[rows + 1]))),
    "InfoNCELoss": (
        lambda: bk.InfoNCELoss(learnable=True, symmetric=True),
        lambda layer, x, rows: layer(x[rows], x[rows + 1]),
    ),
    "NTXentLoss": (lambda: bk.NTXentLoss(learnable=True), lambda layer, x, rows: layer(x[rows], x[rows + 1])),
    "SampledSoftmaxLoss": (
        lambda: bk.SampledSoftmaxLoss(learnable=True),
        lambda layer, x, rows: layer(x[rows], x[rows + 1], x),
    ),
    "LinearCrossEntropyLoss": (
        lambda: bk.LinearCrossEntropyLoss(DIM, CLASSES, bias=True),
        lambda layer, x, rows: layer(x[rows], rows % CLASSES),
    ),
    "GraphPropagation": (
        lambda: bk.GraphPropagation(bk.CsrGraph.from_torch(torch.rand(NODES, NODES).triu() / 4), mean=True),
        lambda layer, x, rows: squares([layer(x, rows)]),
    ),
}
"""For each layer, how to build it, and how to get a loss from it, a table `x` and a batch of the table's rows."""


class Model(nn.Module):
    def __init__(self, layer, loss_of):
        super().__init__()
        self.table = nn.Parameter(torch.randn(NODES, DIM))
        self.layer = layer
        self.loss_of = loss_of

    def forward(self, rows):
        return self.loss_of(self.layer, self.table, rows)


def gradients_of_one_process(model, batches, grad_dtypes):
    """The mean of each batch's gradients, in fp32, as FSDP2 takes it over the ranks."""
    for weight, grad_dtype in zip(model.parameters(), grad_dtypes, strict=True):
        weight.grad_dtype = grad_dtype
    each = [torch.autograd.grad(model(batch), list(model.parameters())) for batch in batches]
    return [torch.stack(gradients).float().mean(0) for gradients in zip(*each, strict=True)]


def check(name, shards_layer, dtype, mesh):
    torch.manual_seed(0)
    make_layer, loss_of = CASES[name]
    model = Model(make_layer(), loss_of)
    plain = copy.deepcopy(model)
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    if shards_layer:
        fully_shard(model.layer, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
    fully_shard(model, mesh=mesh, mp_policy=policy)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    # Whether FSDP2 lets a bf16 weight's gradient stay in fp32 depends on the version of torch.
    grad_dtypes = []
    model.layer.register_forward_pre_hook(lambda *_: grad_dtypes.append([x.grad_dtype for x in model.parameters()]))

    for _ in range(2):  # The second step would show a weight that an op has kept from the first.
        plain.load_state_dict({key: value.full_tensor() for key, value in model.state_dict().items()})
        batches = torch.randint(NODES - 1, (2, ROWS))
        optimizer.zero_grad()
        model(batches[distributed.rank]).backward()
        expected = gradients_of_one_process(plain.to(dtype), batches, grad_dtypes[-1])
        actual = [weight.grad.full_tensor() for weight in model.parameters()]
        assert max(map(relative_error, actual, expected)) < 1e-5, (name, shards_layer, dtype)
        optimizer.step()


def check_linear_sharded_alone_is_refused(mesh):
    """The layer reads the weight without calling `linear`, so FSDP2 never gathers it."""
    layer = bk.LinearCrossEntropyLoss(DIM, CLASSES)
    fully_shard(layer.linear, mesh=mesh)
    with pytest.raises(TypeError, match="DTensor"):
        layer(torch.randn(ROWS, DIM), torch.arange(ROWS))


@needs_loopback
def test_sharded_layers_have_the_gradients_of_one_process():
    assert torchrun("-m", "tests.test_fsdp").count("checked") == 2


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("kind", TEMPERATURE_LAYERS)
def test_a_temperature_saved_as_a_scalar_loads(kind, assign):
    model = copy.deepcopy(nn.ModuleDict({"loss": kind(learnable=True)}))
    model.load_state_dict({"loss.log_temperature": torch.tensor(0.5).log()}, assign=assign)
    assert model["loss"].log_temperature.shape == (1,)
    torch.testing.assert_close(model["loss"].current_temperature(), torch.tensor(0.5))


if __name__ == "__main__":
    with distributed.process_group("cpu"):
        for case in itertools.product(CASES, (False, True), (torch.float32, torch.bfloat16)):
            check(*case, init_device_mesh("cpu", (2,)))
        check_linear_sharded_alone_is_refused(init_device_mesh("cpu", (2,)))
    print("checked")
