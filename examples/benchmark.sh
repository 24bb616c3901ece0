#!/usr/bin/env bash
# Plays every game with every seed, then makes a table and learning curves.
#
#   examples/benchmark.sh [FOLDER]
#   GAMES="Pong Breakout" SEEDS="0 1 2" STEPS=1M POLICY=agent:act examples/benchmark.sh runs
#
# Started again with the same FOLDER, it plays only the runs that are not there yet.
# The curves need matplotlib.
set -euo pipefail

folder=${1:-runs}
read -ra games <<<"${GAMES:-CartPole-v1 Acrobot-v1}"
read -ra seeds <<<"${SEEDS:-0 1 2}"
steps=${STEPS:-100k}
policy=${POLICY:-}
algo=${policy:-random}

# A broken task or policy shows now, and not after hours.
deeprl-tasks check "${games[@]}" ${policy:+--policy "$policy"}

for game in "${games[@]}"; do
    for seed in "${seeds[@]}"; do
        run=$folder/${algo//:/-}/${game//[:\/]/-}/$seed
        if grep -qs '"status": "finished"' "$run"/run-*.json; then
            continue
        fi
        # The episodes of a run that was cut short must not count with those of its second try.
        if [[ -d $run ]]; then
            mkdir -p "${folder%/}-unfinished"
            mv "$run" "$(mktemp -d "${folder%/}-unfinished/XXXXXX")"
        fi
        deeprl-tasks run "$game" -n 8 --steps "$steps" --seed "$seed" --log-dir "$run" \
            ${policy:+--policy "$policy"}
    done
done

deeprl-tasks report "$folder" --pattern '{algo}/{game}/{seed}' --step "$steps" \
    --csv "$folder/table.csv" --plot "$folder/curves.png"
