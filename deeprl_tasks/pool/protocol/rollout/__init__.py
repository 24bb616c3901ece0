"""What both sides know of rollouts: policies, actors, their memory, and how they travel."""
