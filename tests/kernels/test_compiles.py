"""The kernels build for every supported GPU, fit it, and are launched as Triton would launch them. No GPU is needed."""

import functools
import json
import os
import shutil
import subprocess
import sys

import pytest

pytest.importorskip("triton", reason="needs triton")

SHARED_BYTES = {
    "80": 166_912,
    "86": 101_376,
    "89": 101_376,
    "90": 232_448,
    "100": 232_448,
    "120": 101_376,
    "gfx942": 65_536,
}
TENSOR_MEMORY_COLUMNS = 512
MOST_SPILLED_BYTES = 128
MATMUL_KERNELS = {
    *("fusion_forward", "fusion_backward_rows", "fusion_backward_weights"),
    *("softmax_forward", "softmax_backward"),
    "topk_group_maxima",
}
OTHER_KERNELS = {
    *("attention_forward", "attention_backward"),
    *("contrast_prepare", "contrast_gradients", "classes_prepare", "classes_gradients"),
    *("hop_rows", "hop_segments"),
    *("norm_forward", "norm_backward"),
    *("perturb_rows", "score_pairs"),
    *("topk_specials", "topk_rescore"),
}
WIDE_KERNELS = {"block_forward", "block_backward"}

# The widest rows of every tiling, an awkward width, and wide rows.
EVERY_CASE = [
    *(f"{precision}:{dim}:all" for precision in ("bfloat16", "float32", "tf32") for dim in (64, 128)),
    *(f"{precision}:{dim}:all:named" for precision in ("bfloat16", "float32", "tf32") for dim in (128, 256)),
    "float16:48:all",
    "float16:1000:all",
]
QUICK_CASES = {
    "86": [],  # It has the code of 89.
    "89": ["float32:64", "bfloat16:128"],
    "90": ["bfloat16:64", "float16:1000"],
    "120": ["float32:64"],
}


def run_module(name, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run([sys.executable, "-m", name, *arguments], env=environment, text=True, capture_output=True)
    assert done.stdout.strip(), done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


@functools.cache
def compile_for(target):
    cases = EVERY_CASE if os.environ.get("BIPCL_COMPILE_ALL") else QUICK_CASES.get(target, ["bfloat16:64"])
    if not cases:
        pytest.skip("only with BIPCL_COMPILE_ALL=1")
    return run_module("tests.support.ahead_of_time", target, *cases)


@pytest.mark.parametrize("target", SHARED_BYTES)
def test_every_kernel_compiles_and_fits(target):
    compiled = compile_for(target)
    assert [row for row in compiled if row["shared"] > SHARED_BYTES[target]] == []
    assert [row for row in compiled if row["tensor_memory"] > TENSOR_MEMORY_COLUMNS] == []
    assert [row for row in compiled if row["spilled"] > MOST_SPILLED_BYTES and "named" not in row["case"]] == []
    assert [row for row in compiled if row["assumes_small_tensors"]] == []
    assert {row["kernel"] for row in compiled} - WIDE_KERNELS == MATMUL_KERNELS | OTHER_KERNELS

    exact = [row for row in compiled if row["case"].startswith("float32")]
    assert not any(row.get("tf32") for row in exact)
    if target == "90":
        assert {row["kernel"] for row in compiled} >= WIDE_KERNELS
        common = [row for row in compiled if row["case"].startswith("bfloat16:64") and row["kernel"] in MATMUL_KERNELS]
        assert common and all(row["tensor_cores"] == ["wgmma"] for row in common)


@pytest.mark.skipif(not shutil.which("cc") or sys.platform != "linux", reason="needs a C compiler, on Linux")
def test_the_driver_gets_what_triton_itself_would_send():
    (verdicts,) = run_module("tests.support.mock_driver")
    assert (set(verdicts["agree"]), verdicts["differ"]) == (MATMUL_KERNELS | OTHER_KERNELS | WIDE_KERNELS, [])
    (sabotaged,) = run_module("tests.support.mock_driver", "--sabotage")
    assert len(sabotaged["differ"]) >= 10
