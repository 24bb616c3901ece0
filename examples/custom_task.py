"""A task of your own, alone and in a pool. If you have a Gymnasium env, a pool takes it as it is.

python examples/custom_task.py
cd examples && deeprl-tasks check custom_task:Corridor
"""

import numpy as np
from gymnasium import spaces

from deeprl_tasks import BaseTask, ParallelizedTask, evaluate


class Corridor(BaseTask):
    """Walk left (0) or right (1) to a goal on a slippery floor. Each step costs 1, and the goal pays 10."""

    def __init__(self, length=10):
        super().__init__()
        self.length, self.max_steps = length, 5 * length
        self.observation_space = spaces.Box(0, length - 1, (2,), np.float32)  # the position and the goal
        self.action_space = spaces.Discrete(2)
        self.generator = np.random.default_rng()

    def reset(self, *, seed=None):
        if seed is not None:
            self.generator = np.random.default_rng(seed)
        self.position, self.goal = self.generator.choice(self.length, 2, replace=False).tolist()
        self.steps = 0
        return self.state()

    def step(self, action):
        if self.generator.random() > 0.1:
            self.position = min(max(self.position + (1 if action else -1), 0), self.length - 1)
        self.steps += 1
        arrived = self.position == self.goal
        # Agents treat an episode that ran out of time differently from one that reached its end.
        cut_short = self.steps >= self.max_steps and not arrived
        reward = 10.0 if arrived else -1.0
        return self.state(), reward, arrived or cut_short, {"TimeLimit.truncated": cut_short}

    def state(self):
        return np.array([self.position, self.goal], np.float32)


def towards_the_goal(states):
    return (states[:, 1] > states[:, 0]).astype(int)


def main():
    with Corridor() as task:
        print("Alone:", task.reset(seed=0), task.step(task.sample_action()))

    with ParallelizedTask(lambda: Corridor(length=8), 4, seed=0) as tasks:
        tasks.reset()
        print("Goals in the pool:", tasks.get_attr("goal"))
        at_random = evaluate(tasks, lambda states: tasks.sample_actions(), episodes=100)
        print(f"At random: {at_random.mean_return:.1f}")
        results = evaluate(tasks, towards_the_goal, episodes=100)
    print(f"Mean return over {len(results)} episodes: {results.mean_return:.1f}")


if __name__ == "__main__":
    main()
