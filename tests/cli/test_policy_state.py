import numpy as np

from deeprl_tasks.cli.run.policy_state import PolicyState


class Slotted:
    """Has no ``__dict__``, and a ``get_state`` that is not meant for checkpoints."""

    __slots__ = "generator"

    def __init__(self):
        self.generator = np.random.default_rng(0)

    def get_state(self, observation):
        raise AssertionError

    def set_state(self, state):
        raise AssertionError


def test_a_generator_in_a_slot_is_saved_and_an_unrelated_get_state_is_left_alone():
    policy = Slotted()
    state = PolicyState(policy)
    saved, expected = state.get(), policy.generator.random()
    state.set(saved)
    assert policy.generator.random() == expected
