"""A2C for tasks with vector states and discrete actions.

python examples/a2c.py --task CartPole-v0 --steps 100000
"""

import argparse

import torch
from torch import nn
from torch.distributions import Categorical

from deeprl_tasks import ParallelizedTask, evaluate

GAMMA = 0.99
ROLLOUT_STEPS = 5


def network(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


def tensor(array):
    return torch.as_tensor(array, dtype=torch.float32)


def train(tasks, steps):
    actor, critic = network(tasks.state_dim, tasks.action_dim), network(tasks.state_dim, 1)
    parameters = [*actor.parameters(), *critic.parameters()]
    optimizer = torch.optim.Adam(parameters, lr=1e-3)
    states = tasks.reset()
    for update in range(1, steps // (ROLLOUT_STEPS * len(tasks)) + 1):
        rollout = []
        for _ in range(ROLLOUT_STEPS):
            policy, values = Categorical(logits=actor(tensor(states))), critic(tensor(states))[:, 0]
            actions = policy.sample()
            # Finished tasks have reset already: their rows hold the next episode's first state.
            states, rewards, dones, infos = tasks.step(actions.numpy())
            for task in dones.nonzero()[0]:
                if infos[task]["TimeLimit.truncated"]:  # the episode was cut short, and would have gone on
                    rewards[task] += GAMMA * critic(tensor(infos[task]["terminal_observation"])).item()
            rollout.append((policy, actions, values, tensor(rewards), tensor(1 - dones)))

        loss, returns = 0, critic(tensor(states))[:, 0].detach()
        for policy, actions, values, rewards, goes_on in reversed(rollout):
            returns = rewards + GAMMA * goes_on * returns
            advantages = returns - values
            gain = policy.log_prob(actions) * advantages.detach() + 0.01 * policy.entropy()
            loss += (0.5 * advantages**2 - gain).mean() / ROLLOUT_STEPS
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 0.5)
        optimizer.step()
        if update % 200 == 0:
            recent = tasks.episode_results()[-20:]
            print(f"{update * ROLLOUT_STEPS * len(tasks)} steps: return {recent.mean_return:.1f}")
    return actor


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--task", default="CartPole-v0")
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log-dir")
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # the networks are small, and the tasks need the cores

    with ParallelizedTask(args.task, 5, args.log_dir, seed=args.seed) as tasks:
        actor = train(tasks, args.steps)
    with ParallelizedTask(args.task, 10, seed=args.seed + 1) as tasks:
        results = evaluate(tasks, lambda states: actor(tensor(states)).argmax(1), episodes=100)
    print(f"Mean return over {len(results)} episodes: {results.mean_return:.1f}")


if __name__ == "__main__":
    main()
