"""The process that builds a cached bundle: `python -m houghnet.export MODEL FOLDER PRECISION`.

Its parent holds its standard input open, so it notices however the parent ends.
"""

import os
import signal
import sys
import threading
from pathlib import Path
from typing import cast

from houghnet.export.bundling import export
from houghnet.models.errors import HoughNetError
from houghnet.models.files import exit_on_sigterm
from houghnet.models.spec.names import Precision


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


exit_on_sigterm()
threading.Thread(target=_end_with_parent, daemon=True).start()
model, folder, precision = sys.argv[1:]
try:
    export(model, Path(folder), cast(Precision, precision))
except (HoughNetError, OSError) as error:
    sys.exit(f"error: {error}")
