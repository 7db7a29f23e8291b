#!/usr/bin/env bash
# Everything that needs a GPU, from an uninstalled checkout, within ten minutes: bench/gpu.sh [FOLDER [BEAUTY]]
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
    part 170 python3 -m pytest -q -m gpu -n 8 --tb=short
    # Without the caching allocator, an access past a tensor's end is outside any allocation.
    part 50 env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 \
        python3 -m pytest -q tests/kernels -k "cuda-triton and (matches_formula or matches_dense) and dtype1"
    part 240 python3 -m bipcl bench --full intent_fusion info_nce propagate sampled_softmax perturb topk_scores \
        --out "$results/gpu-ops.json"
    part 50 python3 -m bipcl bench step --data "${2:-beauty}" --out "$results/gpu-step.json"
    part 40 python3 -m bipcl bench step --model dsie --data "${2:-beauty}" --out "$results/gpu-step-dsie.json"
    timeout 40 python3 bench/swaps.py > "$results/gpu-swaps.json" || failed=1
    exit $failed
} | tee "$results/gpu.log"
