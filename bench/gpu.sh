#!/usr/bin/env bash
# Everything that needs a GPU, from an uninstalled checkout, within ten minutes: bench/gpu.sh [FOLDER]
# The parts have time limits and write as they go, so one that fails or runs over costs only itself.
set -uo pipefail
cd "$(dirname "$0")/.."
results=${1:-bench/results}
mkdir -p "$results"
export PYTHONPATH=.:kernels${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
failed=0

part() {
    local seconds=$1
    shift
    echo "== $*"
    timeout "$seconds" "$@" 2>&1 || { echo "== FAILED with status $?"; failed=1; }
}

{
    part 130 python3 -m pytest -q -m gpu -n 8 --tb=short -k "not large_offsets"
    part 35 python3 -m pytest -q -m gpu --tb=short tests/kernels/test_large_offsets.py
    # Without the caching allocator, an access past a tensor's end is outside any allocation.
    part 60 env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 \
        python3 -m pytest -q tests/kernels -k "cuda-triton and (matches_formula or matches_dense) and dtype1"
    part 130 python3 -m bipcl bench step --data beauty books --out "$results/gpu-step.json"
    part 220 python3 -m bipcl bench --full intent_fusion info_nce propagate sampled_softmax perturb topk_scores \
        --out "$results/gpu-ops.json"
    exit $failed
} | tee "$results/gpu.log"
