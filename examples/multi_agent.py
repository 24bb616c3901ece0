"""One PPO policy for all agents of a PettingZoo env, with Stable-Baselines3.

python examples/multi_agent.py --log-dir runs/spread

In simple_spread, three agents must cover three landmarks without colliding. It needs `pip install mpe2`.
"""

import argparse

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecNormalize

from deeprl_tasks import ParallelizedTask, evaluate
from deeprl_tasks.adapters import to_sb3


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--task", default="mpe2.simple_spread_v4:parallel_env")
    parser.add_argument("--steps", type=int, default=400_000, help="counting each agent's")
    parser.add_argument("--episodes", type=int, default=200, help="for the evaluation at the end")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log-dir")
    args = parser.parse_args()
    torch.set_num_threads(1)  # the networks are small, and the tasks need the cores

    with ParallelizedTask(args.task, 16, args.log_dir) as tasks:
        # SB3 sees an env for each agent of each task, so one policy learns from all of them.
        envs = VecNormalize(to_sb3(tasks), norm_obs=False, gamma=0.9)
        settings = {"n_steps": 50, "batch_size": 400, "n_epochs": 8, "learning_rate": 2e-3, "gamma": 0.9}
        model = PPO("MlpPolicy", envs, **settings, gae_lambda=0.8, seed=args.seed, device="cpu", verbose=1)
        model.learn(args.steps, log_interval=20)

    def policy(states):
        """The pool's own batches have an axis of tasks, and then one of agents."""
        actions, _ = model.predict(states.reshape(-1, *states.shape[2:]))
        return actions.reshape(*states.shape[:2], *actions.shape[1:])

    # Both play from the same starts. An episode's return is the sum over its agents.
    with ParallelizedTask(args.task, 10) as tasks:
        chance = evaluate(tasks, lambda states: tasks.sample_actions(), args.episodes, seed=args.seed + 1000)
        results = evaluate(tasks, policy, args.episodes, seed=args.seed + 1000)
    print(f"Random play: {chance.mean_return:.1f}")
    print(f"Mean return over {len(results)} episodes: {results.mean_return:.1f}")


if __name__ == "__main__":
    main()
