"""Run the benchmarks, on one thread, and print their tables. Nothing else should be running."""

import argparse
import compileall
import logging
import os
import subprocess
import sys
import tempfile
import warnings
from statistics import median

import device_ops
import diagnosing
import intervals
import overhead
import own_time
import reports
import resuming
import runs
import streaming
import studies
import torch
from common import show


def importing(device: str) -> None:
    compileall.compile_dir("fastai_distmetrics", quiet=1)  # as pip does when it installs
    table = []
    for first in ("fastai.vision.all", "fastai.vision.all, fastai.distributed"):
        code = f"import {first}; from time import perf_counter as now; "
        code += "start = now(); import fastai_distmetrics.all; print(now() - start)"
        taken = median(float(subprocess.check_output([sys.executable, "-W", "ignore", "-c", code])) for _ in range(5))
        table.append([first, f"{taken:.3f}"])
    show("Importing the package", ["after", "seconds"], table)


def compare(commit: str, parts: list[str], device: str) -> None:
    """Run each part with the package and the benchmarks of `commit`, and then with today's, each in a new process."""
    with tempfile.TemporaryDirectory() as old:
        subprocess.run(["tar", "-xC", old], input=subprocess.check_output(["git", "archive", commit]), check=True)
        for part in parts:
            for title, root in ((commit, old), ("today", os.getcwd())):
                print(f"\n## {part}: {title}", flush=True)
                path = os.pathsep.join([root, f"{root}/tests", f"{root}/tests/support"])
                command = [sys.executable, "benchmarks/run.py", part, "--device", device]
                subprocess.run(command, cwd=root, env=os.environ | {"PYTHONPATH": path}, check=True)


PARTS = [overhead.gather, streaming.speed, streaming.accuracy, streaming.memory, overhead.cache]
PARTS += [
    overhead.predictions,
    own_time.steps,
    device_ops.device_ops,
    overhead.history,
    diagnosing.diagnosing,
    resuming.resuming,
    resuming.large_model,
    resuming.long_runs,
    runs.runs,
    reports.reports,
    reports.large_reports,
    intervals.coverage,
    studies.study_coverage,
    studies.study_speed,
    importing,
]

if __name__ == "__main__":
    parts = {part.__name__: part for part in PARTS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"some of: {', '.join(parts)}")
    parser.add_argument("--device", default="cpu", help="for speed, accuracy and cache; the others use the CPU")
    parser.add_argument("--against", metavar="COMMIT", help="run each part as that commit has it first")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"there is no part named {', '.join(unknown)}")
    os.environ["PYTHONWARNINGS"] = "ignore"  # the peers have much to say about absent classes
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    if args.against:
        compare(args.against, args.parts, args.device)
    else:
        for name in args.parts:
            parts[name](args.device)
