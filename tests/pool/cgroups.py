"""Stand-ins for the files of cgroups."""

from deeprl_tasks.common import cores


def join_cgroups(folder, monkeypatch, line, files):
    """Make ``line`` this process's entry in /proc/self/cgroup, and ``files`` all of /sys/fs/cgroup."""
    for name, text in {"../memberships": f"9:name=systemd:/\n{line}", **files}.items():
        path = folder / "cgroup" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    monkeypatch.setattr(cores, "_MEMBERSHIPS", folder / "memberships")
    monkeypatch.setattr(cores, "_CGROUPS", folder / "cgroup")
