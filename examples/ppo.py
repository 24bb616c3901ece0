"""PPO for tasks with vector states, and discrete or continuous actions.

python examples/ppo.py --task CartPole-v0 --checkpoint runs/ppo/checkpoint.pt --log-dir runs/ppo

Stop it at any moment and run the same command again: it ends with the weights of an unbroken run.
"""

import argparse
from pathlib import Path

import torch
from gymnasium import spaces
from torch import nn
from torch.distributions import Categorical, Independent, Normal

from deeprl_tasks import ParallelizedTask, evaluate

GAMMA, GAE_LAMBDA, CLIP = 0.99, 0.95, 0.2
ROLLOUT_STEPS, EPOCHS, MINIBATCHES = 128, 10, 4


def network(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


def tensor(array):
    return torch.as_tensor(array, dtype=torch.float32)


class Agent(nn.Module):
    def __init__(self, tasks):
        super().__init__()
        self.actor, self.critic = network(tasks.state_dim, tasks.action_dim), network(tasks.state_dim, 1)
        discrete = isinstance(tasks.action_space, spaces.Discrete)
        self.log_std = None if discrete else nn.Parameter(torch.zeros(tasks.action_dim))

    def policy(self, states):
        outputs = self.actor(tensor(states))
        if self.log_std is None:
            return Categorical(logits=outputs)
        return Independent(Normal(outputs, self.log_std.exp()), 1)

    def value(self, states):
        return self.critic(tensor(states))[..., 0]


@torch.no_grad()
def collect(agent, tasks, states):
    """One rollout as flat tensors, and the states that follow it."""
    steps = []
    for _ in range(ROLLOUT_STEPS):
        actions = agent.policy(states).sample()
        # Finished tasks have reset already: their rows hold the next episode's first state.
        next_states, rewards, dones, infos = tasks.step(actions.numpy())
        for task in dones.nonzero()[0]:
            if infos[task]["TimeLimit.truncated"]:  # the episode was cut short, and would have gone on
                rewards[task] += GAMMA * agent.value(infos[task]["terminal_observation"]).item()
        steps.append((tensor(states), actions, tensor(rewards), tensor(1 - dones)))
        states = next_states
    seen, actions, rewards, goes_on = map(torch.stack, zip(*steps, strict=True))

    values = agent.value(torch.cat([seen, tensor(states)[None]]))
    advantages = rewards + GAMMA * goes_on * values[1:] - values[:-1]
    for step in reversed(range(ROLLOUT_STEPS - 1)):
        advantages[step] += GAMMA * GAE_LAMBDA * goes_on[step] * advantages[step + 1]
    batch = (seen, actions, agent.policy(seen).log_prob(actions), advantages, advantages + values[:-1])
    return [part.flatten(0, 1) for part in batch], states


def learn(agent, optimizer, batch):
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(batch[0])).chunk(MINIBATCHES):
            states, actions, old_log_probs, advantages, returns = (part[rows] for part in batch)
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
            policy = agent.policy(states)
            ratios = (policy.log_prob(actions) - old_log_probs).exp()
            gain = torch.min(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
            loss = 0.5 * (agent.value(states) - returns) ** 2 - gain - 0.01 * policy.entropy()
            optimizer.zero_grad()
            loss.mean().backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()


def save(path, steps, agent, optimizer, tasks):
    checkpoint = {
        "steps": steps,
        "agent": agent.state_dict(),
        "optimizer": optimizer.state_dict(),
        "generator": torch.get_rng_state(),
        "tasks": tasks.state_dict(),
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.tmp")
    torch.save(checkpoint, draft)
    draft.replace(path)  # a kill leaves the old checkpoint or the new one


def resume(path, agent, optimizer, tasks):
    """The steps taken so far, and the tasks' states, in the middle of their episodes."""
    checkpoint = torch.load(path)
    agent.load_state_dict(checkpoint["agent"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    torch.set_rng_state(checkpoint["generator"])
    print(f"Resuming after {checkpoint['steps']} steps")
    return checkpoint["steps"], tasks.load_state_dict(checkpoint["tasks"])


def train(tasks, args):
    agent = Agent(tasks)
    optimizer = torch.optim.Adam(agent.parameters(), lr=1e-3)
    if args.checkpoint and args.checkpoint.exists():
        steps, states = resume(args.checkpoint, agent, optimizer, tasks)
    else:
        steps, states = 0, tasks.reset()
    while steps < args.steps and not tasks.episode_results()[-20:].mean_return >= args.stop_at:
        batch, states = collect(agent, tasks, states)
        learn(agent, optimizer, batch)
        steps += ROLLOUT_STEPS * len(tasks)
        if args.checkpoint:
            save(args.checkpoint, steps, agent, optimizer, tasks)
        print(f"{steps} steps: return {tasks.episode_results()[-20:].mean_return:.1f}", flush=True)
    return agent


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--task", default="CartPole-v0")
    parser.add_argument("--steps", type=int, default=50_000)
    parser.add_argument("--stop-at", type=float, default=float("inf"), help="a mean return over 20 episodes")
    parser.add_argument("--episodes", type=int, default=100, help="for the evaluation at the end")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log-dir")
    parser.add_argument(
        "--checkpoint", type=Path, help="written after each update; resumed from if it exists"
    )
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # the networks are small, and the tasks need the cores

    with ParallelizedTask(args.task, 5, args.log_dir, seed=args.seed) as tasks:
        agent = train(tasks, args)
    with ParallelizedTask(args.task, 10, seed=args.seed + 1) as tasks:
        results = evaluate(tasks, lambda states: agent.policy(states).mode, args.episodes)
    print(f"Mean return over {len(results)} episodes: {results.mean_return:.1f}")


if __name__ == "__main__":
    main()
