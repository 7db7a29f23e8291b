"""Outside libraries that some tests compare with."""

import pytest
import torch


def import_pytorch_geometric():
    """`.ci/run` runs these tests on an older torch."""
    if not hasattr(torch.jit, "script"):
        pytest.skip("PyTorch Geometric 2.8 cannot be imported without torch.jit.script", allow_module_level=True)
    return pytest.importorskip("torch_geometric")
