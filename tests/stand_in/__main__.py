"""`python -m tests.stand_in COMMAND...` runs a command on the stand-in."""

import os
import subprocess
import sys
import tempfile

from tests.stand_in import Unavailable, build

if len(sys.argv) < 2:
    sys.exit(__doc__)
with tempfile.TemporaryDirectory(prefix="stand-in-") as folder:
    try:
        environment = os.environ | build(folder)
    except Unavailable as error:
        sys.exit(str(error))
    sys.exit(subprocess.run(sys.argv[1:], env=environment).returncode)
