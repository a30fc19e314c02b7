"""Run the benchmarks, on one thread, and print their tables. Nothing else should be running."""

import argparse
import compileall
import logging
import os
import subprocess
import sys
import warnings
from statistics import median

import device_ops
import diagnosing
import overhead
import own_time
import reports
import resuming
import runs
import streaming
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


PARTS = [overhead.gather, streaming.speed, streaming.accuracy, streaming.memory, overhead.cache]
PARTS += [
    overhead.predictions,
    own_time.steps,
    device_ops.device_ops,
    overhead.history,
    diagnosing.diagnosing,
    resuming.resuming,
    resuming.large_model,
    runs.runs,
    reports.reports,
    importing,
]

if __name__ == "__main__":
    parts = {part.__name__: part for part in PARTS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"some of: {', '.join(parts)}")
    parser.add_argument("--device", default="cpu", help="for speed, accuracy and cache; the others use the CPU")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"there is no part named {', '.join(unknown)}")
    os.environ["PYTHONWARNINGS"] = "ignore"  # the peers have much to say about absent classes
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    for name in args.parts:
        parts[name](args.device)
