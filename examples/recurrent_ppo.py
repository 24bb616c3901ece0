"""Recurrent PPO on CartPole with its velocities hidden, which takes memory to solve.

python examples/recurrent_ppo.py
python examples/recurrent_ppo.py --feed-forward    # the same agent without memory, which fails
"""

import argparse

import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

from deeprl_tasks import Actor, ParallelizedTask, PolicyOutput, evaluate
from deeprl_tasks.adapters import to_torch
from deeprl_tasks.normalizers import RescaleNormalizer, normalize

GAMMA, GAE_LAMBDA, CLIP = 0.99, 0.95, 0.2
TASKS, ROLLOUT_STEPS, EPOCHS, MINIBATCHES = 64, 16, 4, 2
WIDTH = 64


def without_velocities(states):
    """The cart's position and the pole's angle, scaled to about 1."""
    return states[:, ::2] * np.float32([1, 10])


def start_tasks(seed, log_dir):
    pool = ParallelizedTask("CartPole-v1", TASKS, log_dir, seed=seed, processes=0)  # too cheap for workers
    return to_torch(normalize(pool, states=without_velocities, rewards=RescaleNormalizer(0.05)))


class Agent(nn.Module, Actor):
    """The pool keeps each task's memory between calls, and sets it to ``start`` when an episode begins."""

    def __init__(self, state_dim, action_dim, remembers):
        super().__init__()
        self.remembers = remembers
        self.encoder = nn.Sequential(nn.Linear(state_dim, WIDTH), nn.Tanh())
        self.cell = nn.GRUCell(WIDTH, WIDTH)
        self.logits, self.value = (
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, outputs))
            for outputs in (action_dim, 1)
        )

    def start(self, observation_space, action_space):
        return torch.zeros(WIDTH)

    def act(self, seen, memory):
        memory = self.remember(seen.states, memory)
        policy = Categorical(logits=self.logits(memory))
        actions = policy.sample()
        return PolicyOutput(actions, {"log_probs": policy.log_prob(actions)}), memory

    def remember(self, states, memory):
        return self.cell(self.encoder(states), memory if self.remembers else None)

    def unroll(self, states, dones, memory):
        """The memory after each of a rollout's states, from that of step 0. This time it has gradients."""
        memories = []
        for its_states, its_dones in zip(states, dones, strict=True):
            memories.append(self.remember(its_states, memory))
            memory = memories[-1] * ~its_dones[:, None]  # `start` is all zeros
        return torch.stack(memories)


@torch.no_grad()
def advantages_and_returns(agent, rollout):
    dones = rollout.dones
    memories = agent.unroll(rollout.states, dones, rollout.memory)
    values = agent.value(memories)[..., 0]
    next_values = torch.cat([values[1:], agent.value(agent.remember(rollout.next_states, memories[-1])).T])
    # After an episode's end comes nothing, unless it was only cut short.
    last_memories = agent.remember(rollout.terminal_observations, memories[dones])
    next_values[dones] = rollout.truncated[dones] * agent.value(last_memories)[:, 0]
    advantages = rollout.rewards.float() + GAMMA * next_values - values
    for step in reversed(range(ROLLOUT_STEPS - 1)):
        advantages[step] += GAMMA * GAE_LAMBDA * ~dones[step] * advantages[step + 1]
    return (advantages - advantages.mean()) / (advantages.std() + 1e-8), advantages + values


def learn(agent, optimizer, rollout):
    batch = (rollout.states, rollout.dones, rollout.actions, rollout.extras["log_probs"])
    batch += advantages_and_returns(agent, rollout)
    for _ in range(EPOCHS):
        # A minibatch has all the steps of some tasks, since each step needs the memory of the one before.
        for tasks in torch.randperm(TASKS).chunk(MINIBATCHES):
            states, dones, actions, old_log_probs, advantages, returns = (part[:, tasks] for part in batch)
            memories = agent.unroll(states, dones, rollout.memory[tasks])
            policy = Categorical(logits=agent.logits(memories))
            ratios = (policy.log_prob(actions) - old_log_probs).exp()
            gain = torch.min(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
            loss = 0.5 * (agent.value(memories)[..., 0] - returns) ** 2 - gain - 0.01 * policy.entropy()
            optimizer.zero_grad()
            loss.mean().backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()


def train(tasks, args):
    agent = Agent(tasks.state_dim, tasks.action_dim, remembers=not args.feed_forward)
    optimizer = torch.optim.Adam(agent.parameters(), lr=2e-3)
    updates = -(-args.steps // (ROLLOUT_STEPS * TASKS))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, updates)
    tasks.reset()
    for update in range(1, updates + 1):
        learn(agent, optimizer, tasks.rollout(agent, ROLLOUT_STEPS))
        schedule.step()
        if update % 20 == 0:
            recent = tasks.episode_results()[-TASKS:].mean_return
            print(f"{update * ROLLOUT_STEPS * TASKS} steps: return {recent:.1f}", flush=True)
    return agent


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--feed-forward", action="store_true", help="wipe the memory at every step")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log-dir")
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # the networks are small

    with start_tasks(args.seed, args.log_dir) as tasks:
        results = evaluate(tasks, train(tasks, args), episodes=100)
    print(f"Mean return over {len(results)} episodes: {results.mean_return:.1f}")


if __name__ == "__main__":
    main()
