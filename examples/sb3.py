"""Stable-Baselines3's PPO on a pool, with its own VecNormalize and evaluate_policy.

python examples/sb3.py --task CartPole-v1 --log-dir runs/sb3
"""

import argparse

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize, sync_envs_normalization

from deeprl_tasks import ParallelizedTask
from deeprl_tasks.adapters import to_sb3


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--task", default="CartPole-v1")
    parser.add_argument("--steps", type=int, default=50_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log-dir")
    args = parser.parse_args()
    torch.set_num_threads(1)  # the networks are small, and the tasks need the cores

    # The pool logs the episodes and reports them to SB3, so there is no Monitor to add.
    with ParallelizedTask(args.task, 8, args.log_dir) as tasks:
        envs = VecNormalize(to_sb3(tasks))
        model = PPO("MlpPolicy", envs, n_steps=128, batch_size=256, seed=args.seed, device="cpu", verbose=1)
        model.learn(args.steps, log_interval=10)

    with ParallelizedTask(args.task, 10, seed=args.seed + 1) as tasks:
        test_envs = VecNormalize(to_sb3(tasks), training=False)
        sync_envs_normalization(envs, test_envs)
        returns, _ = evaluate_policy(model, test_envs, n_eval_episodes=100, return_episode_rewards=True)
    print(f"Mean return over {len(returns)} episodes: {np.mean(returns):.1f}")


if __name__ == "__main__":
    main()
