"""Episode files with chosen contents."""

import json


def write_log(path, rows, columns="r,l,t", t_start=1000.0, env_id="Game", **header):
    path.parent.mkdir(parents=True, exist_ok=True)
    first_line = json.dumps({"t_start": t_start, "env_id": env_id, **header})
    lines = [f"#{first_line}", columns, *(",".join(map(str, row)) for row in rows)]
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def write_run(folder, returns, length=10, env_id="Game", **record):
    """A run with one episode a second. ``record`` is what ``deeprl-tasks run`` would have noted."""
    rows = [(total, length, second) for second, total in enumerate(returns, 1)]
    write_log(folder / f"{env_id}.monitor.csv", rows, env_id=env_id)
    if record:
        (folder / "run-1.json").write_text(json.dumps(record))
    return folder
