"""`python -m simgpu script.py ...` and `python -m simgpu -m module ...` run as `python` would, on the simulator."""

import runpy
import sys
from pathlib import Path

if sys.argv[1] == "-m":
    sys.argv = sys.argv[2:]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
else:
    sys.argv = sys.argv[1:]
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    runpy.run_path(sys.argv[0], run_name="__main__")
