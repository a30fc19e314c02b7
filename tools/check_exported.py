"""Fail if the notebooks are not clean, or the modules are not what they export. Uncommitted work is fine."""

import subprocess
import sys
from pathlib import Path


def contents() -> dict[Path, bytes]:
    return {
        path: path.read_bytes() for path in [*Path("nbs").rglob("*.ipynb"), *Path("fastai_distmetrics").rglob("*.py")]
    }


before = contents()
for command in ("nbdev-clean", "nbdev-export"):
    subprocess.run([Path(sys.executable).with_name(command)], check=True)
after = contents()
if stale := sorted(str(path) for path in before | after if before.get(path) != after.get(path)):
    sys.exit(f"These were out of step with the notebooks, and have been rewritten: {', '.join(stale)}")
