"""What every package needs: argument checks, optional imports, notices, and handling subprocesses."""
