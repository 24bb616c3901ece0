"""Stand-ins for simulators whose data is not public. Tests put ``FOLDER`` on ``sys.path``."""

from pathlib import Path

FOLDER = Path(__file__).parent
