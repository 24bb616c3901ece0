"""Makes the manual's pictures again. Run it from the project's root; it takes a few minutes."""

import subprocess
import sys
import tempfile
from pathlib import Path

import av
from gymnasium.envs.box2d.lunar_lander import heuristic

from deeprl_tasks import make

HERE = Path(__file__).parent


def draw_curves(scratch: Path) -> None:
    for agent in ("ppo", "a2c"):
        for seed in "012":
            log_dir = scratch / agent / "CartPole-v0" / seed
            options = ["--steps", "40000", "--seed", seed, "--log-dir", str(log_dir)]
            subprocess.run([sys.executable, f"examples/{agent}.py", *options], check=True)
    options = ["--pattern", "{algo}/{game}/{seed}", "--window", "30", "--plot", str(HERE / "curves.png")]
    subprocess.run([sys.executable, "-m", "deeprl_tasks", "report", str(scratch), *options], check=True)


def draw_tutorial(scratch: Path) -> None:
    script = subprocess.check_output([sys.executable, "-m", "tests.documents", HERE.parent / "tutorial.rst"])
    subprocess.run([sys.executable, "-c", script], cwd=scratch, check=True)
    options = ["--plot", str(HERE / "tutorial.png")]
    subprocess.run([sys.executable, "-m", "deeprl_tasks", "report", str(scratch), *options], check=True)


def draw_landing(scratch: Path) -> None:
    with make("LunarLander-v3") as task:
        task.record_video(scratch)
        state, done = task.reset(seed=1), False
        while not done:
            state, _, done, _ = task.step(heuristic(task.env, state))
    # A git host shows a GIF in a page, but no MP4.
    with av.open(str(task.video_paths()[0])) as video:
        frames = [frame.to_image().resize((360, 240)) for frame in video.decode(video=0)][::3]
    frames = [frame.quantize(16) for frame in frames]
    frames[0].save(HERE / "landing.gif", save_all=True, append_images=frames[1:], duration=60, loop=0)


if __name__ == "__main__":
    for draw in (draw_landing, draw_tutorial, draw_curves):
        with tempfile.TemporaryDirectory() as folder:
            draw(Path(folder))
