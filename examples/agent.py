"""A complete policy for ``deeprl-tasks run``, to copy and fill in. From this folder:

    deeprl-tasks run CartPole-v1 MountainCar-v0 --episodes 100 --policy agent:Agent
    deeprl-tasks run CartPole-v1 --episodes 100 --policy agent:Agent --policy-arg weights=best.npz
    deeprl-tasks run CartPole-v1 --episodes 100 --policy agent:act

``run`` does not train. The weights come from your own training code, which can write them with
``np.savez("best.npz", **{"CartPole-v1": matrix})``.
"""

import numpy as np

from deeprl_tasks import Actor

# For each game, a matrix with a row for each action and a column for each number in a state.
BUILT_IN = {
    "CartPole-v1": [[0, 0, 0, 0], [0.1, 0.3, 3, 1]],  # push towards where the pole is falling
    "MountainCar-v0": [[0, -1], [0, 0], [0, 1]],  # push the way the car is already going
}


def act(states):
    """The simplest policy is a function from a batch of states to a batch of actions."""
    return (states[:, 2] > 0).astype(int)


class Agent(Actor):
    """A linear policy that sometimes explores, and then holds its random action for a few steps."""

    def __init__(self, game, weights=None, epsilon=0.0, hold=4):
        """``run`` builds one for each game. It gives ``game``, and the rest comes from ``--policy-arg``."""
        matrices = BUILT_IN if weights is None else np.load(weights)
        if game not in matrices:
            raise ValueError(f"There are weights for {', '.join(matrices)}, but none for {game}.")
        self.matrix, self.epsilon, self.hold = np.asarray(matrices[game]), epsilon, hold
        # `run` has seeded np.random with --seed, and --resume saves this generator with the run.
        self.generator = np.random.default_rng(np.random.randint(2**31))

    def start(self, observation_space, action_space):
        """One task's memory at the start of an episode. ``run`` keeps it, also in checkpoints."""
        return {"action": np.int64(0), "steps_left": np.int64(0)}

    def act(self, seen, memory):
        """``seen.states`` and the arrays in ``memory`` have a row for each task."""
        scores = seen.states @ self.matrix.T
        best = scores.argmax(axis=1)
        random = self.generator.integers(len(self.matrix), size=len(scores))

        explores = self.generator.random(len(scores)) < self.epsilon
        holds = memory["steps_left"] > 0
        actions = np.select([holds, explores], [memory["action"], random], best)
        steps_left = np.select([holds, explores], [memory["steps_left"] - 1, self.hold - 1], 0)
        return actions, {"action": actions, "steps_left": steps_left}
