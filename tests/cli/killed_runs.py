"""Plays a resumable run many times, killed before its first file operation, before its second, and so on.

``python -m tests.cli.killed_runs FOLDER ARGUMENT...`` leaves each run, played to its end, in ``FOLDER/<n>``.
The commands are forks of this process, which is much quicker than starting Python for each.
"""

import os
import signal
import sys
from itertools import count

from deeprl_tasks.cli import main


def is_killed(folder, arguments, operations):
    """Run the command, with a SIGKILL before it opens, renames or removes a file for the n-th time."""

    def kill_in_time(event, details):
        nonlocal operations
        if event in ("open", "os.rename", "os.remove") and str(details[0]).startswith(folder):
            operations -= 1
            if operations == 0:
                os.kill(os.getpid(), signal.SIGKILL)

    if (child := os.fork()) == 0:
        sys.addaudithook(kill_in_time)
        try:
            main([*arguments, "--resume", "--log-dir", folder], standalone_mode=False)
            os._exit(0)
        except BaseException as error:
            print(repr(error), file=sys.stderr)
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL), folder
    return status != 0


if __name__ == "__main__":
    root, *arguments = sys.argv[1:]
    main([*arguments, "--log-dir", f"{root}/unbroken"], standalone_mode=False)
    for operations in count(1):
        folder = f"{root}/{operations}"
        if not is_killed(folder, arguments, operations):
            break
        # The second kill falls into the resuming itself.
        if is_killed(folder, arguments, 1 + operations % 12):
            is_killed(folder, arguments, 0)
