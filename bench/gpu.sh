#!/usr/bin/env bash
# Everything that needs a GPU, from an uninstalled checkout, within ten minutes and the most valuable part first.
#
#     bench/gpu.sh [FOLDER [BEAUTY]]
#     DRY_RUN=1 bench/gpu.sh FOLDER     checks the script on the CPU: the same commands, at small sizes
#
# The parts have time limits and write as they go, so one that fails or runs over costs only itself.
set -uo pipefail
cd "$(dirname "$0")/.."
results=${1:-bench/results}
mkdir -p "$results"
export PYTHONPATH=.:kernels${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
failed=0

beauty=${2:-beauty} books=books workers=12 slowness=1
bench=(python3 -m bipcl bench --device cuda)
full=(--full)
# Without the caching allocator, an access past a tensor's end is outside any allocation.
sanitizer=(env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1)
ops=(topk_scores propagate ragged_attention linear_cross_entropy clip add_layer_norm info_nce nt_xent
     sampled_softmax intent_fusion perturb indexed_scores supervised_contrastive)
if [[ -n ${DRY_RUN:-} ]]; then
    slowness=4
    beauty=tiny books=tiny workers=2 bench=(python3 -m bipcl bench --device cpu) full=() sanitizer=() ops=(perturb)
fi

part() {
    local seconds=$(($1 * slowness))
    shift
    echo "== $*"
    # An interrupt, unlike the default signal, lets `bipcl bench` print the rows that it has measured.
    timeout --signal INT --kill-after 1 "$seconds" "$@" 2>&1 || { echo "== FAILED with status $?"; failed=1; }
}

# Compiling takes longer than measuring, so all benchmarks first run side by side, only to fill the compilers' caches.
warm_up() {
    local limit=(timeout --kill-after 1 "$1")
    echo "== compiling"
    for preset in default paper; do
        "${limit[@]}" "${bench[@]}" step "${full[@]}" --preset $preset --data "$beauty" > /dev/null 2>&1 &
    done
    for op in "${ops[@]}"; do
        "${limit[@]}" "${bench[@]}" "$op" "${full[@]}" > /dev/null 2>&1 &
    done
    wait
}

{
    part 150 python3 -m pytest -q -m gpu -n "$workers" --tb=short -r fE --ignore tests/integrations --continue-on-collection-errors
    warm_up 70
    part 45 "${bench[@]}" step "${full[@]}" --data "$beauty" --out "$results/gpu-step-default.json"
    part 45 "${bench[@]}" step "${full[@]}" --preset paper --data "$beauty" --out "$results/gpu-step.json"
    part 40 "${bench[@]}" step --preset paper --data "$books" --out "$results/gpu-step-books.json"
    part 150 "${bench[@]}" "${ops[@]}" "${full[@]}" --out "$results/gpu-ops.json"
    part 35 "${sanitizer[@]}" python3 -m pytest -q -r fE tests/kernels -k "cuda-triton and matches and dtype1"
    part 25 "${bench[@]}" step --model dsie --preset paper --data "$beauty" --out "$results/gpu-step-dsie.json"
    part 25 sh -c 'python3 bench/swaps.py > "$0.new" && mv "$0.new" "$0"' "$results/gpu-swaps.json"
    exit $failed
} | tee "$results/gpu.log"
