"""PPO whose policy runs in the pool's workers: one round trip per rollout, not one per step.

python examples/rollout.py --task CartPole-v0
"""

import argparse

import torch
from torch import nn
from torch.distributions import Categorical

from deeprl_tasks import ParallelizedTask, PolicyOutput, evaluate

GAMMA, GAE_LAMBDA, CLIP = 0.99, 0.95, 0.2
ROLLOUT_STEPS, EPOCHS, MINIBATCHES = 128, 10, 4


def network(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


def tensor(array):
    return torch.as_tensor(array, dtype=torch.float32)


class Actor(nn.Module):
    """The pool sends this to the workers at each call, so they always act on the latest weights."""

    def __init__(self, state_dim, action_dim):
        super().__init__()
        self.logits = network(state_dim, action_dim)

    def forward(self, states):
        policy = Categorical(logits=self.logits(states))
        actions = policy.sample()
        return PolicyOutput(actions, {"log_probs": policy.log_prob(actions)})


@torch.no_grad()
def as_batch(rollout, critic):
    """Flat tensors, from arrays whose first axes are (steps, tasks)."""
    states, dones = tensor(rollout.states), torch.as_tensor(rollout.dones)
    values = critic(states)[..., 0]
    next_values = torch.cat([values[1:], critic(tensor(rollout.next_states)).T])
    # After an episode's end comes nothing, unless it was only cut short.
    cut_short = tensor(rollout.truncated[rollout.dones])
    next_values[dones] = cut_short * critic(tensor(rollout.terminal_observations))[:, 0]
    advantages = tensor(rollout.rewards) + GAMMA * next_values - values
    for step in reversed(range(ROLLOUT_STEPS - 1)):
        advantages[step] += GAMMA * GAE_LAMBDA * ~dones[step] * advantages[step + 1]
    actions, log_probs = torch.as_tensor(rollout.actions), tensor(rollout.extras["log_probs"])
    return [part.flatten(0, 1) for part in (states, actions, log_probs, advantages, advantages + values)]


def train(tasks, steps):
    actor, critic = Actor(tasks.state_dim, tasks.action_dim), network(tasks.state_dim, 1)
    parameters = [*actor.parameters(), *critic.parameters()]
    optimizer = torch.optim.Adam(parameters, lr=1e-3)
    tasks.reset()
    for taken in range(0, steps, ROLLOUT_STEPS * len(tasks)):
        rollout = tasks.rollout(actor, ROLLOUT_STEPS)
        batch = as_batch(rollout, critic)
        for _ in range(EPOCHS):
            for rows in torch.randperm(len(batch[0])).chunk(MINIBATCHES):
                states, actions, old_log_probs, advantages, returns = (part[rows] for part in batch)
                advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
                policy = Categorical(logits=actor.logits(states))
                ratios = (policy.log_prob(actions) - old_log_probs).exp()
                gain = torch.min(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
                loss = 0.5 * (critic(states)[:, 0] - returns) ** 2 - gain - 0.01 * policy.entropy()
                optimizer.zero_grad()
                loss.mean().backward()
                nn.utils.clip_grad_norm_(parameters, 0.5)
                optimizer.step()
        print(f"{taken + rollout.rewards.size} steps: return {tasks.episode_results()[-20:].mean_return:.1f}")
    return actor


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--task", default="CartPole-v0")
    parser.add_argument("--steps", type=int, default=50_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log-dir")
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # the networks are small, and the tasks need the cores

    with ParallelizedTask(args.task, 8, args.log_dir, seed=args.seed) as tasks:
        actor = train(tasks, args.steps)
    with ParallelizedTask(args.task, 10, seed=args.seed + 1) as tasks:
        results = evaluate(tasks, lambda states: actor.logits(tensor(states)).argmax(1), episodes=100)
    print(f"Mean return over {len(results)} episodes: {results.mean_return:.1f}")


if __name__ == "__main__":
    main()
