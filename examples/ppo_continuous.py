"""PPO for continuous control, in CleanRL's manner and under its wrappers.

python examples/ppo_continuous.py --task HalfCheetah-v4

Only the import of SyncVectorEnv is this library's. With Gymnasium's, it trains to the same weights.
"""

import argparse
from collections import deque

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Independent, Normal

from deeprl_tasks.adapters import SyncVectorEnv

GAMMA, GAE_LAMBDA, CLIP, LEARNING_RATE = 0.99, 0.95, 0.2, 3e-4
EPOCHS, MINIBATCHES = 10, 32


def make_env(env_id):
    env = gym.make(env_id)
    env = gym.wrappers.FlattenObservation(env)
    env = gym.wrappers.RecordEpisodeStatistics(env)
    env = gym.wrappers.ClipAction(env)
    env = gym.wrappers.NormalizeObservation(env)
    env = gym.wrappers.TransformObservation(env, lambda state: np.clip(state, -10, 10), env.observation_space)
    env = gym.wrappers.NormalizeReward(env, gamma=GAMMA)
    return gym.wrappers.TransformReward(env, lambda reward: np.clip(reward, -10, 10))


def tensor(array):
    return torch.as_tensor(array, dtype=torch.float32)


def network(inputs, outputs, last_gain):
    layers = nn.Linear(inputs, 64), nn.Linear(64, 64), nn.Linear(64, outputs)
    for layer, gain in zip(layers, (2**0.5, 2**0.5, last_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


class Agent(nn.Module):
    def __init__(self, inputs, actions):
        super().__init__()
        self.actor, self.critic = network(inputs, actions, 0.01), network(inputs, 1, 1.0)
        self.log_std = nn.Parameter(torch.zeros(actions))

    def policy(self, states):
        return Independent(Normal(self.actor(states), self.log_std.exp(), validate_args=False), 1)

    def value(self, states):
        return self.critic(states)[..., 0]


@torch.no_grad()
def collect(agent, envs, states, ended, length, returns):
    """One rollout as flat tensors, the states that follow it, and which of those ended an episode."""
    steps = []
    for _ in range(length):
        seen = tensor(states)
        actions = agent.policy(seen).sample()
        states, rewards, terminated, truncated, infos = envs.step(actions.numpy())
        # The step after an episode's end only resets the env, so there is nothing to learn from it.
        played, ended = torch.as_tensor(~ended), terminated | truncated
        steps.append((seen, actions, played, tensor(rewards), tensor(~terminated), tensor(~ended)))
        if "episode" in infos:
            returns.extend(infos["episode"]["r"][infos["_episode"]])
    seen, actions, played, rewards, has_future, goes_on = map(torch.stack, zip(*steps, strict=True))

    values = agent.value(torch.cat([seen, tensor(states)[None]]))
    advantages = rewards + GAMMA * has_future * values[1:] - values[:-1]
    for step in reversed(range(length - 1)):
        advantages[step] += GAMMA * GAE_LAMBDA * goes_on[step] * advantages[step + 1]
    batch = (seen, actions, agent.policy(seen).log_prob(actions), advantages, advantages + values[:-1])
    return [part[played] for part in batch], states, ended


def learn(agent, optimizer, batch):
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(batch[0])).tensor_split(MINIBATCHES):
            states, actions, old_log_probs, advantages, targets = (part[rows] for part in batch)
            advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
            ratios = (agent.policy(states).log_prob(actions) - old_log_probs).exp()
            gain = torch.min(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
            loss = 0.25 * (agent.value(states) - targets) ** 2 - gain
            optimizer.zero_grad()
            loss.mean().backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--task", default="HalfCheetah-v4")
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--tasks", type=int, default=8)
    parser.add_argument("--rollout", type=int, default=2048, help="each env's steps between two updates")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", help="a file for the weights")
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # the networks are small

    envs = SyncVectorEnv([lambda: make_env(args.task)] * args.tasks)
    agent = Agent(*envs.single_observation_space.shape, *envs.single_action_space.shape)
    optimizer = torch.optim.Adam(agent.parameters(), LEARNING_RATE, eps=1e-5)
    states, _ = envs.reset(seed=args.seed)
    ended, returns = np.zeros(args.tasks, bool), deque(maxlen=100)
    for taken in range(0, args.steps, args.rollout * args.tasks):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - taken / args.steps)
        batch, states, ended = collect(agent, envs, states, ended, args.rollout, returns)
        learn(agent, optimizer, batch)
        print(f"Mean return over {len(returns)} episodes: {np.mean(returns or np.nan):.1f}", flush=True)
    envs.close()
    if args.save:
        torch.save(agent.state_dict(), args.save)


if __name__ == "__main__":
    main()
