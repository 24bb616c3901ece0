"""PPO on Atari pixels. A good player takes millions of steps, and so a GPU.

python examples/ppo_atari.py --game Breakout --log-dir runs/breakout
"""

import argparse

import torch
from torch import nn
from torch.distributions import Categorical

from deeprl_tasks import ParallelizedTask, PixelAtari, evaluate
from deeprl_tasks.normalizers import SignNormalizer, normalize

GAMMA, GAE_LAMBDA, CLIP, LEARNING_RATE = 0.99, 0.95, 0.1, 2.5e-4
ROLLOUT_STEPS, EPOCHS, MINIBATCHES = 128, 4, 4
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def tensor(array, dtype=None):
    return torch.as_tensor(array, dtype=dtype, device=DEVICE)


class Agent(nn.Module):
    def __init__(self, frames, actions):
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Conv2d(frames, 32, 8, stride=4), nn.ReLU()),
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
        features = self.body(tensor(states) / 255)
        return Categorical(logits=self.actor(features)), self.critic(features)[:, 0]


@torch.no_grad()
def collect(agent, tasks, states):
    """One rollout as flat tensors, and the states that follow it."""
    steps = []
    for _ in range(ROLLOUT_STEPS):
        seen = tensor(states)
        policy, values = agent(seen)
        actions = policy.sample()
        # A lost life is `done` too, but only a whole game counts as an episode in the logs.
        states, rewards, dones, infos = tasks.step(actions.cpu().numpy())
        for task in dones.nonzero()[0]:
            if infos[task]["TimeLimit.truncated"]:
                rewards[task] += GAMMA * agent(infos[task]["terminal_observation"][None])[1].item()
        outcome = tensor(rewards, torch.float32), tensor(1 - dones)
        steps.append((seen, actions, policy.log_prob(actions), values, *outcome))
    seen, actions, log_probs, values, rewards, goes_on = map(torch.stack, zip(*steps, strict=True))

    next_values = torch.cat([values[1:], agent(states)[1][None]])
    advantages = rewards + GAMMA * goes_on * next_values - values
    for step in reversed(range(ROLLOUT_STEPS - 1)):
        advantages[step] += GAMMA * GAE_LAMBDA * goes_on[step] * advantages[step + 1]
    batch = (seen, actions, log_probs, advantages, advantages + values)
    return [part.flatten(0, 1) for part in batch], states


def learn(agent, optimizer, batch):
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(batch[0])).chunk(MINIBATCHES):
            states, actions, old_log_probs, advantages, returns = (part[rows] for part in batch)
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
            policy, values = agent(states)
            ratios = (policy.log_prob(actions) - old_log_probs).exp()
            gain = torch.min(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
            loss = 0.25 * (values - returns) ** 2 - gain - 0.01 * policy.entropy()
            optimizer.zero_grad()
            loss.mean().backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()


def train(tasks, steps):
    agent = Agent(tasks.state_dim[0], tasks.action_dim).to(DEVICE)
    optimizer = torch.optim.Adam(agent.parameters(), LEARNING_RATE, eps=1e-5)
    states, steps_per_update = tasks.reset(), ROLLOUT_STEPS * len(tasks)
    for taken in range(0, steps, steps_per_update):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - taken / steps)
        batch, states = collect(agent, tasks, states)
        learn(agent, optimizer, batch)
        print(f"{taken + steps_per_update} steps: score {tasks.episode_results()[-100:].mean_return:.1f}")
    return agent


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--game", default="Breakout")
    parser.add_argument("--steps", type=int, default=10_000_000)
    parser.add_argument("--tasks", type=int, default=8)
    parser.add_argument("--episodes", type=int, default=30, help="for the evaluation at the end")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log-dir")
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    game = args.game

    def task_fn(log_dir):
        return PixelAtari(game, log_dir=log_dir)

    with ParallelizedTask(task_fn, args.tasks, args.log_dir, seed=args.seed) as tasks:
        # The agent learns from the rewards' signs; the logs keep the game's own score.
        agent = train(normalize(tasks, rewards=SignNormalizer()), args.steps)
    with ParallelizedTask(task_fn, args.tasks, seed=args.seed + 1) as tasks:
        results = evaluate(tasks, lambda states: agent(states)[0].sample(), args.episodes)
    print(f"Mean return over {len(results)} episodes: {results.mean_return:.1f}")


if __name__ == "__main__":
    main()
