"""The worker's side: it builds some of the tasks, steps them, plays policies on them and replays them."""
