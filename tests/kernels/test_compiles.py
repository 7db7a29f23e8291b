"""The kernels build for every supported GPU and fit it. No driver is needed."""

import functools
import json
import os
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
MATMUL_KERNELS = {
    "fusion_forward",
    "fusion_backward_rows",
    "fusion_backward_weights",
    "softmax_forward",
    "softmax_backward",
    "topk_group_maxima",
}
OTHER_KERNELS = {
    *("attention_forward", "attention_backward"),
    *("fusion_sum_parts", "perturb_rows"),
    *("normalize_rows", "finish_losses", "finish_gradients"),
    *("hop_rows", "hop_segments", "hop_hubs"),
    *("norm_forward", "norm_backward", "norm_sum_parts"),
    *("topk_specials", "topk_rescore"),
}

# The widest rows of every tiling, an awkward width, and wide rows.
EVERY_CASE = [
    *(f"{precision}:{dim}:all" for precision in ("bfloat16", "float32", "tf32") for dim in (64, 128, 256)),
    "float16:48:all",
    "float16:1000:all",
]
QUICK_CASES = {
    "89": ["float32:128", "float32:256"],
    "90": ["bfloat16:64:all", "float32:64", "float16:1000"],
    "100": ["bfloat16:64", "float32:64"],
}


@functools.cache
def compile_for(architecture):
    cases = EVERY_CASE if os.environ.get("BIPCL_COMPILE_ALL") else QUICK_CASES.get(architecture, ["bfloat16:64"])
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.ahead_of_time", architecture, *cases]
    return [json.loads(line) for line in subprocess.check_output(command, env=environment, text=True).splitlines()]


@pytest.mark.parametrize("architecture", SHARED_BYTES)
def test_every_kernel_compiles_and_fits(architecture):
    compiled = compile_for(architecture)
    assert [row for row in compiled if row["shared"] > SHARED_BYTES[architecture]] == []
    assert [row for row in compiled if row["tensor_memory"] > TENSOR_MEMORY_COLUMNS] == []
    assert {row["kernel"] for row in compiled} == MATMUL_KERNELS | OTHER_KERNELS


def test_bfloat16_on_hopper_uses_tensor_cores_without_spills():
    compiled = [row for row in compile_for("90") if row["case"] == "bfloat16:64:all"]
    assert compiled and [row for row in compiled if row["spilled"]] == []
    assert all(row["tensor_cores"] == ["wgmma"] for row in compiled if row["kernel"] in MATMUL_KERNELS)


def test_float32_is_not_rounded_to_tf32():
    compiled = [row for row in compile_for("90") if row["case"].startswith("float32:64")]
    assert compiled and not any(row["tf32"] for row in compiled)
