#!/usr/bin/env bash
# A SLURM array with one job for each game and seed. Submit it from the folder that holds agent.py:
#
#   sbatch slurm.sh
#
# A job that is preempted goes back into the queue, and then continues its run. If some jobs reach the time
# limit, submit the array again: finished runs are skipped, and the others go on. Then make the table:
#
#   deeprl-tasks report runs --pattern '{algo}/{game}/{seed}' --step 1M --strict
#
#SBATCH --array=0-9
#SBATCH --cpus-per-task=4
#SBATCH --time=01:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:TERM@60
set -euo pipefail

# --array above needs an index for each game and seed: 2 games with 5 seeds are 0-9.
games=(CartPole-v1 MountainCar-v0)
game=${games[SLURM_ARRAY_TASK_ID % ${#games[@]}]}
seed=$((SLURM_ARRAY_TASK_ID / ${#games[@]}))

# With exec, the command takes the shell's place, and so gets the SIGTERM that makes it save a checkpoint.
exec deeprl-tasks run "$game" --steps "${STEPS:-1M}" --seed "$seed" \
    --policy agent:Agent --policy-arg epsilon=0.05 \
    --resume --log-dir "runs/agent/$game/$seed"
