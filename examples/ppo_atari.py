"""PPO on Atari pixels, in CleanRL's manner and under its wrappers. A good player takes a GPU.

python examples/ppo_atari.py --game Breakout

Only the import of SyncVectorEnv is this library's. With Gymnasium's, it trains to the same weights.
"""

import argparse
from collections import deque

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common import atari_wrappers
from torch import nn
from torch.distributions import Categorical

from deeprl_tasks.adapters import SyncVectorEnv

GAMMA, GAE_LAMBDA, CLIP, LEARNING_RATE = 0.99, 0.95, 0.1, 2.5e-4
EPOCHS, MINIBATCHES = 4, 4
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def make_env(game):
    env = gym.make(f"ale_py:{game}NoFrameskip-v4")
    env = gym.wrappers.RecordEpisodeStatistics(env)  # innermost, so it sees whole games and their own score
    env = atari_wrappers.NoopResetEnv(env, noop_max=30)
    env = atari_wrappers.MaxAndSkipEnv(env, skip=4)
    env = atari_wrappers.EpisodicLifeEnv(env)
    if "FIRE" in env.unwrapped.get_action_meanings():
        env = atari_wrappers.FireResetEnv(env)
    env = atari_wrappers.ClipRewardEnv(env)
    env = gym.wrappers.ResizeObservation(env, (84, 84))
    env = gym.wrappers.GrayscaleObservation(env)
    return gym.wrappers.FrameStackObservation(env, 4)


def tensor(array, dtype=torch.float32):
    return torch.as_tensor(array, dtype=dtype, device=DEVICE)


class Agent(nn.Module):
    def __init__(self, actions):
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Conv2d(4, 32, 8, stride=4), nn.ReLU()),
            *(nn.Conv2d(32, 64, 4, stride=2), nn.ReLU()),
            *(nn.Conv2d(64, 64, 3), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(64 * 7 * 7, 512), nn.ReLU()),
        )
        self.actor, self.critic = nn.Linear(512, actions), nn.Linear(512, 1)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.orthogonal_(layer.weight, {self.actor: 0.01, self.critic: 1.0}.get(layer, 2**0.5))
                nn.init.zeros_(layer.bias)

    def forward(self, states):
        # States stay uint8 until here: a quarter of the memory, and of the traffic to the GPU.
        features = self.body(states / 255)
        return Categorical(logits=self.actor(features)), self.critic(features)[:, 0]


@torch.no_grad()
def collect(agent, envs, states, ended, length, scores):
    """One rollout as flat tensors, the states that follow it, and which of those ended a life."""
    steps = []
    for _ in range(length):
        seen = tensor(states, torch.uint8)
        policy, values = agent(seen)
        actions = policy.sample()
        states, rewards, terminated, truncated, infos = envs.step(actions.cpu().numpy())
        # The step after a life's end only resets the env, so there is nothing to learn from it.
        played, ended = tensor(~ended, torch.bool), terminated | truncated
        outcome = tensor(rewards), tensor(~terminated), tensor(~ended)
        steps.append((seen, actions, policy.log_prob(actions), values, played, *outcome))
        if "episode" in infos:
            scores.extend(infos["episode"]["r"][infos["_episode"]])
    seen, actions, log_probs, values, played, rewards, has_future, goes_on = map(
        torch.stack, zip(*steps, strict=True)
    )

    next_values = torch.cat([values[1:], agent(tensor(states, torch.uint8))[1][None]])
    advantages = rewards + GAMMA * has_future * next_values - values
    for step in reversed(range(length - 1)):
        advantages[step] += GAMMA * GAE_LAMBDA * goes_on[step] * advantages[step + 1]
    batch = (seen, actions, log_probs, advantages, advantages + values)
    return [part[played] for part in batch], states, ended


def learn(agent, optimizer, batch):
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(batch[0])).chunk(MINIBATCHES):
            states, actions, old_log_probs, advantages, targets = (part[rows] for part in batch)
            advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
            policy, values = agent(states)
            ratios = (policy.log_prob(actions) - old_log_probs).exp()
            gain = torch.min(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
            loss = 0.25 * (values - targets) ** 2 - gain - 0.01 * policy.entropy()
            optimizer.zero_grad()
            loss.mean().backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--game", default="Breakout")
    parser.add_argument("--steps", type=int, default=10_000_000)
    parser.add_argument("--tasks", type=int, default=8)
    parser.add_argument("--rollout", type=int, default=128, help="each env's steps between two updates")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", help="a file for the weights")
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    torch.backends.cudnn.deterministic = True

    envs = SyncVectorEnv([lambda: make_env(args.game)] * args.tasks)
    agent = Agent(envs.single_action_space.n).to(DEVICE)
    optimizer = torch.optim.Adam(agent.parameters(), LEARNING_RATE, eps=1e-5)
    states, _ = envs.reset(seed=args.seed)
    ended, scores = np.zeros(args.tasks, bool), deque(maxlen=100)
    for taken in range(0, args.steps, args.rollout * args.tasks):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - taken / args.steps)
        batch, states, ended = collect(agent, envs, states, ended, args.rollout, scores)
        learn(agent, optimizer, batch)
        print(f"Mean return over {len(scores)} episodes: {np.mean(scores or np.nan):.1f}", flush=True)
    envs.close()
    if args.save:
        torch.save(agent.state_dict(), args.save)


if __name__ == "__main__":
    main()
