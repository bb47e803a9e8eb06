"""Run a command with the stand-in GPU: `python -m tests.standin amptune search base.yaml`"""

import os
import sys

from tests.standin import environment

os.execvpe(sys.argv[1], sys.argv[1:], environment())
