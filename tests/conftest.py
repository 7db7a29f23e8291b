import os

import pytest
import torch
from hypothesis import settings

# Triton reads this when a kernel is defined, so it must be set before any kernel is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("interpreter"):
        pytest.importorskip("triton", reason="needs triton")
        if torch.cuda.is_available():
            pytest.skip("the kernels run on the GPU here, not in Triton's interpreter")
        from tests.support import interpreter

        interpreter.install()


@pytest.fixture(autouse=True)
def fresh_start(monkeypatch):
    """Tests change the constants that plans are made from."""
    from tests.support.ops import forget_plans

    if not torch.cuda.is_available():  # The interpreter would take seconds for each trial.
        monkeypatch.setattr("bipcl_kernels.trial.STREAMED_ROWS", 150)
    torch.manual_seed(0)
    forget_plans()
