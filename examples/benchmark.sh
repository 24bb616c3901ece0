#!/usr/bin/env bash
# Plays every game with every seed, then makes a table and learning curves.
#
#   examples/benchmark.sh [FOLDER]
#   GAMES="Pong Breakout" SEEDS="0 1 2" STEPS=1M POLICY=agent:act examples/benchmark.sh runs
#
# Started again with the same FOLDER, it goes on where it stopped. A larger STEPS extends the runs.
# The curves need matplotlib.
set -euo pipefail

folder=${1:-runs}
read -ra games <<<"${GAMES:-CartPole-v1 Acrobot-v1}"
steps=${STEPS:-100k}
policy=${POLICY:-}
algo=${policy:-random}

# A broken task or policy shows now, and not after hours.
deeprl-tasks check "${games[@]}" ${policy:+--policy "$policy"}

for game in "${games[@]}"; do
    for seed in ${SEEDS:-0 1 2}; do
        deeprl-tasks run "$game" --steps "$steps" --seed "$seed" ${policy:+--policy "$policy"} \
            --resume --log-dir "$folder/${algo//:/-}/${game//[:\/]/-}/$seed"
    done
done

# With --strict, a run that is unfinished or missing from the table fails the script.
deeprl-tasks report "$folder" --pattern '{algo}/{game}/{seed}' --step "$steps" --strict \
    --csv "$folder/table.csv" --plot "$folder/curves.png"
