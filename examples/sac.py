"""SAC with a replay buffer, for tasks with vector states and continuous actions. It evaluates as it goes.

python examples/sac.py --task Pendulum-v1 --log-dir runs/sac
"""

import argparse
import copy
from pathlib import Path

import torch
from torch import nn
from torch.distributions import Normal

from deeprl_tasks import ParallelizedTask, evaluate, load_runs, plot_curves
from deeprl_tasks.adapters import to_torch

TASKS = 4
GAMMA = 0.98
TARGET_RATE = 0.02
LEARNING_RATE = 3e-3
BATCH_SIZE = 128
RANDOM_STEPS = 1000


def network(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    )


class Policy(nn.Module):
    def __init__(self, state_dim, action_space):
        super().__init__()
        self.layers = network(state_dim, 2 * action_space.shape[0])
        low, high = torch.tensor(action_space.low), torch.tensor(action_space.high)
        self.middle, self.reach = (high + low) / 2, (high - low) / 2

    def forward(self, states):
        """The likeliest actions, with which it is evaluated."""
        return self.middle + self.reach * self.layers(states).chunk(2, -1)[0].tanh()

    def sample(self, states):
        means, log_stds = self.layers(states).chunk(2, -1)
        normal = Normal(means, log_stds.clamp(-5, 2).exp(), validate_args=False)
        draws = normal.rsample()
        log_probs = normal.log_prob(draws) - (1 - draws.tanh() ** 2 + 1e-6).log()
        return self.middle + self.reach * draws.tanh(), log_probs.sum(-1)


class Critics(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.one, self.other = network(inputs, 1), network(inputs, 1)

    def forward(self, states, actions):
        pairs = torch.cat([states, actions], -1)
        return torch.cat([self.one(pairs), self.other(pairs)], -1)


class ReplayBuffer:
    """Keeps every transition of a run of ``capacity`` steps."""

    def __init__(self, capacity):
        self.capacity, self.size, self.columns = capacity, 0, None

    def add(self, *batches):
        self.columns = self.columns or [torch.empty(self.capacity, *batch.shape[1:]) for batch in batches]
        for column, batch in zip(self.columns, batches, strict=True):
            column[self.size : self.size + len(batch)] = batch
        self.size += len(batches[0])

    def sample(self):
        rows = torch.randint(self.size, (BATCH_SIZE,))
        return [column[rows] for column in self.columns]


class Agent:
    def __init__(self, tasks):
        self.policy = Policy(tasks.state_dim, tasks.action_space)
        self.critics = Critics(tasks.state_dim + tasks.action_dim)
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_temperature, self.target_entropy = torch.zeros((), requires_grad=True), -tasks.action_dim
        self.of_policy = [*self.policy.parameters(), self.log_temperature]
        self.optimizer = torch.optim.Adam([*self.of_policy, *self.critics.parameters()], LEARNING_RATE)

    def update(self, states, actions, rewards, successors, terminated):
        temperature = self.log_temperature.detach().exp()
        with torch.no_grad():
            next_actions, log_probs = self.policy.sample(successors)
            values = self.targets(successors, next_actions).amin(-1) - temperature * log_probs
            # An episode that a time limit cut short would have gone on, so only a termination stops this.
            targets = rewards + GAMMA * (1 - terminated) * values
        self.optimizer.zero_grad()
        ((self.critics(states, actions) - targets[:, None]) ** 2).mean().backward()

        new_actions, log_probs = self.policy.sample(states)
        policy_loss = temperature * log_probs - self.critics(states, new_actions).amin(-1)
        temperature_loss = -self.log_temperature * (log_probs.detach() + self.target_entropy)
        (policy_loss + temperature_loss).mean().backward(inputs=self.of_policy)
        self.optimizer.step()
        for target, source in zip(self.targets.parameters(), self.critics.parameters(), strict=True):
            target.lerp_(source.detach(), TARGET_RATE)


def train(tasks, args):
    agent, buffer = Agent(tasks), ReplayBuffer(args.steps)
    states = tasks.reset()
    for steps in range(TASKS, args.steps + 1, TASKS):
        with torch.no_grad():
            actions = (
                tasks.sample_actions() if steps <= RANDOM_STEPS else agent.policy.sample(states.float())[0]
            )
        next_states, rewards, _, infos = tasks.step(actions)
        # Where an episode has ended, `next_states` has the next one's first state, and `successors` its last.
        buffer.add(states, actions, rewards, infos.successors, infos.terminated)
        states = next_states
        if steps >= RANDOM_STEPS:
            agent.update(*buffer.sample())
        if steps % args.evaluate_every < TASKS or steps + TASKS > args.steps:
            # The same pool serves, since its training episodes go on afterwards where they were.
            results = evaluate(tasks, agent.policy, args.episodes, seed=args.seed + 1000)
            training = tasks.new_episodes().mean_return
            print(
                f"{steps} steps: training return {training:.1f}, evaluation return {results.mean_return:.1f}"
            )
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--task", default="Pendulum-v1")
    parser.add_argument("--steps", type=int, default=12_000)
    parser.add_argument("--evaluate-every", type=int, default=1000, metavar="STEPS")
    parser.add_argument("--episodes", type=int, default=20, help="in each evaluation")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log-dir", default="runs/sac")
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # the networks are small, and the tasks need the cores

    with to_torch(ParallelizedTask(args.task, TASKS, args.log_dir, seed=args.seed)) as tasks:
        results = train(tasks, args)
    curve = Path(args.log_dir, "evaluation.png")
    plot_curves(load_runs(args.log_dir, evaluation=True), curve)
    print(f"The evaluation curve is in {curve}.")
    print(f"Mean return over {len(results)} episodes: {results.mean_return:.1f}")


if __name__ == "__main__":
    main()
