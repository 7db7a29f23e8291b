"""The examples in plain torch. Those that build on another library are tested in `integrations/`."""

import runpy
from pathlib import Path

import pytest
import torch

from tests.support.ops import relative_error


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["clip_loss", "simgcl", "transformer"])
def test_the_swap_keeps_the_loss_and_the_gradients(name, device):
    example, outcomes = runpy.run_path(str(Path(__file__).parents[1] / f"examples/{name}.py")), []
    for kind in ("Swapped", "Original"):
        torch.manual_seed(0)
        model = example[kind]().to(device)
        loss = model(*(x.to(device) for x in example["make_batch"](1088)))
        outcomes.append([loss, *torch.autograd.grad(loss, model.parameters())])
    assert max(map(relative_error, *outcomes)) < 1e-4
