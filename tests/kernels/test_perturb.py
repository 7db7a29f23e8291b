import pytest
import torch

import bipcl_kernels as bk
from bipcl_kernels.perturb import reference
from tests.support.ops import DTYPES, assert_matches


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(70, 48), (2, 3, 5), (0, 8)])
def test_matches_formula(target, dtype, shape):
    noise = torch.randn(2, *shape)
    assert_matches(
        lambda x: bk.perturb(x, 0.1, noise=noise.to(x.device), backend=target.backend),
        lambda x: reference.perturb(x, 0.1, noise.to(x)),
        [torch.randn(shape).where(torch.rand(shape) > 0.1, 0)],
        dtype,
        target.device,
    )


def test_views_differ_lie_at_epsilon_and_follow_the_seed():
    x = torch.randn(50, 16)
    first, again = (bk.perturb(x, 0.3, 3, generator=torch.Generator().manual_seed(5)) for _ in range(2))
    assert torch.equal(first, again)
    assert not torch.equal(first[0], first[1])
    torch.testing.assert_close((first - x).norm(dim=-1), torch.full((3, 50), 0.3))
