"""Compile `device.cpp`, once for each version of it, of torch and of Python, into a cache that all checkouts share."""

import hashlib
import importlib.util
import os
import shutil
import sys
import sysconfig
from pathlib import Path
from unittest import mock

import torch
from filelock import FileLock

NAME = "simgpu_native"
SOURCE = Path(__file__).with_name("device.cpp")


def _folder():
    versions = f"{torch.__version__} {sysconfig.get_config_var('SOABI')}"
    digest = hashlib.sha256(SOURCE.read_bytes() + versions.encode()).hexdigest()[:16]
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fastai_distmetrics", f"simgpu-{digest}")


def _compile(folder):
    from torch.utils import cpp_extension  # slow to import, and seldom needed

    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])  # ninja is in the environment
    compiler = os.environ.get("CXX", "c++")
    for tool, cure in ((compiler, "apt-get install g++"), ("ninja", "pip install ninja")):
        if not shutil.which(tool, path=path):
            raise SystemExit(f"The simulated GPU needs {tool}, which is missing. Install it, for example by: {cure}")
    print(f"Compiling the simulated GPU into {folder}. It takes about a minute, once.", file=sys.stderr, flush=True)
    (folder / "lock").unlink(missing_ok=True)  # torch's own, which a killed build leaves behind
    with mock.patch.dict(os.environ, PATH=path):
        return cpp_extension.load(NAME, [str(SOURCE)], extra_cflags=["-O1", "-w"], build_directory=str(folder))


def _load():
    folder = _folder()
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "building"):  # ranks start together
        if not (folder / "built").exists():
            module = _compile(folder)
            (folder / "built").touch()
            return module
    spec = importlib.util.spec_from_file_location(NAME, folder / f"{NAME}.so")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


native = _load()
