"""The ops' cases under pytest-benchmark, for tracking one op while you change it.

pytest bench -k "info_nce and 3001" --benchmark-group-by=group
"""

import pytest
import torch

from bipcl.devices import choose_device
from bipcl.tools.bench.cases import CASES, OURS, make_case
from bipcl.tools.bench.measure import extra_bytes, seconds_of
from bipcl.tools.bench.ops import make_call, why_absent

SIZES = [
    pytest.param(op, size, id="-".join(map(str, [op, *size.values()])))
    for op, (_, sizes) in CASES.items()
    for size in sizes
]
CONTENDERS = [
    OURS,
    "eager",
    "compiled",
    "attention",
    "padded",
    "torch CSR",
    "CSR, kept transpose",
    "CSR, chosen rows",
    "torch chunked",
    "Inf-CL",
    "cut-cross-entropy",
    "Liger",
]


@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize("backward", [False, True], ids=["forward", "both"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize(("op", "size"), SIZES)
def test_op(benchmark, op, size, dtype, backward, contender):
    device = choose_device(None)
    case = make_case(op, size, device, dtype)
    if contender not in case.contenders or len(case.flops) <= backward:
        pytest.skip("not in this race")
    call = make_call(case, contender, backward)
    if reason := why_absent(call, None):
        assert contender != OURS, reason
        pytest.skip(reason)
    benchmark.group = f"{op} {size} {dtype} {'both' if backward else 'forward'}"
    benchmark.extra_info["extra_mib"] = extra_bytes(call, device) / 2**20
    benchmark(seconds_of, call, device)
