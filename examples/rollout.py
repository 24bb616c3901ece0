"""PPO whose policy runs in the pool's workers, which play the next rollout while this process learns.

python examples/rollout.py --task CartPole-v0 --checkpoint runs/rollout/checkpoint.pt

Stop it at any moment and run the same command again: it ends with the weights of an unbroken run.
"""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.distributions import Categorical

from deeprl_tasks import ParallelizedTask, PolicyOutput, evaluate
from deeprl_tasks.adapters import to_torch

GAMMA, GAE_LAMBDA, CLIP = 0.99, 0.95, 0.2
ROLLOUT_STEPS, EPOCHS, MINIBATCHES = 128, 10, 4


def network(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


class Policy(nn.Module):
    """The collector sends its weights to the workers whenever it delivers a rollout."""

    def __init__(self, state_dim, action_dim):
        super().__init__()
        self.logits = network(state_dim, action_dim)

    def forward(self, states):
        choices = Categorical(logits=self.logits(states))
        actions = choices.sample()
        # The weights will have changed when these steps are learnt from, so note how likely each action was.
        return PolicyOutput(actions, {"log_probs": choices.log_prob(actions)})


@torch.no_grad()
def as_batch(rollout, critic):
    """Flat tensors, from those whose first axes are (steps, tasks)."""
    states, dones = rollout.states.float(), rollout.dones
    values = critic(states)[..., 0]
    next_values = torch.cat([values[1:], critic(rollout.next_states.float()).T])
    # After an episode's end comes nothing, unless it was only cut short.
    next_values[dones] = rollout.truncated[dones] * critic(rollout.terminal_observations.float())[:, 0]
    advantages = rollout.rewards.float() + GAMMA * next_values - values
    for step in reversed(range(ROLLOUT_STEPS - 1)):
        advantages[step] += GAMMA * GAE_LAMBDA * ~dones[step] * advantages[step + 1]
    batch = (states, rollout.actions, rollout.extras["log_probs"], advantages, advantages + values)
    return [part.flatten(0, 1) for part in batch]


def learn(agent, optimizer, batch):
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(batch[0])).chunk(MINIBATCHES):
            states, actions, old_log_probs, advantages, returns = (part[rows] for part in batch)
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
            choices = Categorical(logits=agent.policy.logits(states))
            ratios = (choices.log_prob(actions) - old_log_probs).exp()
            gain = torch.min(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
            loss = 0.5 * (agent.critic(states)[:, 0] - returns) ** 2 - gain - 0.01 * choices.entropy()
            optimizer.zero_grad()
            loss.mean().backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()


def save(path, steps, parts):
    checkpoint = {name: part.state_dict() for name, part in parts.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.tmp")
    torch.save(checkpoint | {"steps": steps, "generator": torch.get_rng_state()}, draft)
    draft.replace(path)  # a kill leaves the old checkpoint or the new one


def resume(path, parts):
    """Load the checkpoint, and return the steps taken so far."""
    checkpoint = torch.load(path)
    for name, part in parts.items():
        part.load_state_dict(checkpoint[name])
    torch.set_rng_state(checkpoint["generator"])
    print(f"Resuming after {checkpoint['steps']} steps")
    return checkpoint["steps"]


def train(tasks, args):
    agent = nn.ModuleDict(
        {"policy": Policy(tasks.state_dim, tasks.action_dim), "critic": network(tasks.state_dim, 1)}
    )
    optimizer = torch.optim.Adam(agent.parameters(), lr=1e-3)
    # The state of the tasks includes the rollout that is under way, which the next `collect` delivers first.
    parts = {"agent": agent, "optimizer": optimizer, "tasks": tasks}
    if args.checkpoint and args.checkpoint.exists():
        steps = resume(args.checkpoint, parts)
    else:
        steps = 0
        tasks.reset()
    with tasks.collect(agent.policy, ROLLOUT_STEPS, ahead=1) as rollouts:
        while steps < args.steps:
            learn(agent, optimizer, as_batch(next(rollouts), agent.critic))
            steps += ROLLOUT_STEPS * len(tasks)
            if args.checkpoint:
                save(args.checkpoint, steps, parts)
            print(f"{steps} steps: return {tasks.episode_results()[-20:].mean_return:.1f}", flush=True)
    return agent.policy


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--task", default="CartPole-v0")
    parser.add_argument("--steps", type=int, default=50_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--processes", type=int)
    parser.add_argument("--log-dir")
    parser.add_argument(
        "--checkpoint", type=Path, help="written after each update; resumed from if it exists"
    )
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # the networks are small, and the tasks need the cores

    pool = ParallelizedTask(args.task, 8, args.log_dir, seed=args.seed, processes=args.processes)
    with to_torch(pool) as tasks:
        policy = train(tasks, args)
    with ParallelizedTask(args.task, 10, seed=args.seed + 1, processes=args.processes) as tasks:
        results = evaluate(tasks, lambda states: policy.logits(torch.tensor(states).float()).argmax(1), 100)
    print(f"Mean return over {len(results)} episodes: {results.mean_return:.1f}")


if __name__ == "__main__":
    main()
