"""Eight games of Pong in worker processes, with their frames in shared memory. ``make demo`` runs this."""

import time

from deeprl_tasks import ParallelizedTask, PixelAtari

STEPS = 1500


def main() -> None:
    with ParallelizedTask(lambda log_dir: PixelAtari("Pong", log_dir=log_dir), 8, seed=0) as tasks:
        states = tasks.reset()
        print(f"{len(tasks)} x {tasks.name} in the processes {sorted(set(tasks.pids))}")
        print(f"states: {states.dtype} {states.shape}")
        started = time.perf_counter()
        for _ in range(STEPS):
            _, _, dones, infos = tasks.step(tasks.sample_actions())
            for info in infos[dones]:
                print(f"a game ended {info['episode']['r']:+.0f} after {info['episode']['l']} steps")
        print(f"{STEPS * len(tasks) / (time.perf_counter() - started):,.0f} steps a second")


if __name__ == "__main__":
    main()
