"""Stable-Baselines3's PPO, with its own make_vec_env, Monitor and VecNormalize.

python examples/sb3.py --task Hopper-v4 --log-dir runs/sb3

Only the import of DummyVecEnv is this library's. With Stable-Baselines3's, it trains to the same weights.
"""

import argparse

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from deeprl_tasks.adapters import DummyVecEnv


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--task", default="Hopper-v4")
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--tasks", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log-dir")
    parser.add_argument("--save", help="a file for the weights")
    args = parser.parse_args()
    torch.set_num_threads(1)  # the networks are small

    envs = VecNormalize(
        make_vec_env(args.task, args.tasks, monitor_dir=args.log_dir, vec_env_cls=DummyVecEnv)
    )
    model = PPO("MlpPolicy", envs, n_steps=128, batch_size=256, seed=args.seed, device="cpu", verbose=1)
    model.learn(args.steps, log_interval=10)
    envs.close()
    if args.save:
        torch.save(model.policy.state_dict(), args.save)
    returns = [episode["r"] for episode in model.ep_info_buffer]
    print(f"Mean return over {len(returns)} episodes: {np.mean(returns or np.nan):.1f}")


if __name__ == "__main__":
    main()
