#!/usr/bin/env bash
# Every run behind docs/accuracy.md. It takes hours on two cores.
#   bench/accuracy.sh BEAUTY YELP GAMES RECTOOLS_PYTHON RECBOLE_PYTHON BEAUTY_SEQUENCES MOVIELENS_1M INVOICES STEAM TIMED_BEAUTY \
#       BEAUTY_ITEMS MOVIELENS_ITEMS STEAM_ITEMS TIMED_BEAUTY_ITEMS
# The peers' environments need `rectools[torch]`, and `recbole` with `numpy<2`.
set -euo pipefail
results=$(dirname "$0")/results/accuracy
runs=${RUNS:-$(mktemp -d)}
declare -A paths=([beauty]=$1 [yelp]=$2 [games]=$3)
rectools=$4 recbole=$5

sweep() {
    local name=$1-$2 options=("${paths[$2]}")
    if [[ $2 == games ]]; then options+=(--core 3 --set split=users seen=keep); fi
    bipcl sweep "${options[@]}" --out "$runs/$2" "${@:3}"
    cp "$runs/$2/sweep.csv" "$results/$name.csv"
}

peer() {
    local options=()
    if [[ $4 == games ]]; then options=(--core 3); fi
    python "$(dirname "$0")/peers/run.py" "$1" "$2" "$3" "${paths[$4]}" "$5" --limit 1200 "${options[@]}" |
        sed "s/\"events.txt\"/\"games\"/" >> "$results/peers.jsonl"
}

protocol() { python "$(dirname "$0")/protocols.py" "$@" >> "$results/protocols.jsonl"; }

rm -f "$results/peers.jsonl" "$results/protocols.jsonl"
protocol last-event "$6"
protocol next-month "$8"
protocol last-event "$7"
protocol later-tenth "$9"
protocol later-tenth "${10}"
protocol last-event "$6" --items "${11}"
protocol last-event "$7" --items "${12}"
protocol next-month "$8" --item-name Description
protocol later-tenth "$9" --items "${13}"
protocol later-tenth "${10}" --items "${14}"
cosine='"loss": "sampled_softmax", "n_negatives": 128, "lightning_module_kwargs": {"logits_t": 0.1},
    "similarity_module_kwargs": {"distance": "cosine"}'
for data in beauty yelp; do
    sweep default $data --seeds 3
    sweep paper $data --preset paper --seeds 3
    sweep ablations $data --preset paper --ablations
    OMP_NUM_THREADS=1 bipcl train "${paths[$data]}" --device cpu --out "$runs/run-$data" --overwrite \
        --set links=0 optimizer=adamw learning_rate=0.01 patience=4 least_gain=0.03  # The curve is then that of the network alone.
    cp "$runs/run-$data/metrics.json" "$results/run-$data.json"
    peer "$rectools" rectools SASRec $data "{\"lr\": 0.005, \"dropout_rate\": 0.3, \"n_heads\": 2, $cosine}"
    peer "$rectools" rectools HSTU $data "{\"lr\": 0.005, \"dropout_rate\": 0.3, \"n_heads\": 1, $cosine}"
    peer "$rectools" rectools EASE $data '{"regularization": 200}'
done
peer "$rectools" rectools SASRec beauty '{"lr": 0.003, "dropout_rate": 0.3, "n_heads": 2}'
peer "$rectools" rectools HSTU beauty "{\"lr\": 0.01, \"dropout_rate\": 0.5, \"n_blocks\": 1, \"n_heads\": 2, $cosine}"
peer "$rectools" rectools SASRec yelp "{\"lr\": 0.01, \"dropout_rate\": 0.5, \"n_blocks\": 1, \"n_heads\": 2, $cosine}"

peer "$recbole" recbole GRU4Rec beauty {}
sweep default games
for data in games beauty; do
    seeds=$([[ $data == games ]] && echo 2 || echo 1)
    sweep dsie $data --model dsie
    sweep dsie-ablations $data --model dsie --preset paper --ablations --seeds "$seeds"
    network=(--model dsie --max-steps 1200 --set links=0 validate_every=400)
    sweep dsie-study-parts $data "${network[@]}" --ablations
    for values in agreement_temperature=0.3,0.1,1 layers=3,1,5 interests=3,1,6; do
        sweep "dsie-study-${values%=*}" $data "${network[@]}" --vary $values
    done
    peer "$rectools" rectools popular $data {}
    for model in SINE GRU4Rec; do
        peer "$recbole" recbole $model $data '{"learning_rate": 0.003, "train_batch_size": 1024, "embedding_size": 128}'
        peer "$recbole" recbole $model $data '{"learning_rate": 0.01, "train_batch_size": 2048}'
    done
done
