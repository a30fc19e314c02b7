"""Install a wheel, an sdist and a git URL of HEAD outside the checkout, and train on 2 ranks with each.

The environment is new and has no dev dependency. With --lowest it has the lowest versions that setup.cfg allows,
and the test suite runs on those as well.
"""

import argparse
import configparser
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
IS_INSTALLED = """
import importlib.metadata, pathlib, sys, fastai_distmetrics
folder = pathlib.Path(fastai_distmetrics.__file__).parent
assert folder.is_relative_to(sys.prefix) and (folder / "py.typed").exists(), folder
assert not {"nbdev", "pytest", "torchmetrics"} & {d.name for d in importlib.metadata.distributions()}
"""


def run(*command: object, cwd: Path) -> None:
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run([str(part) for part in command], cwd=cwd, env=env, check=True)


def main(lowest: bool) -> None:
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    pins = config["options"]["install_requires"].replace(">=", "==").split() if lowest else []
    with tempfile.TemporaryDirectory() as name:
        work = Path(name).resolve()
        clone, python = work / "clone", work / "venv/bin/python"
        run("git", "clone", "-q", ROOT, clone, cwd=work)
        run(sys.executable, "-m", "build", "-q", "--outdir", work / "dist", clone, cwd=work)
        run(sys.executable, "-m", "venv", work / "venv", cwd=work)
        (wheel,), (sdist,) = work.glob("dist/*.whl"), work.glob("dist/*.tar.gz")
        for source in (wheel, sdist, f"git+{clone.as_uri()}"):
            run(python, "-m", "pip", "install", "-q", source, *pins, cwd=work)
            run(python, "-c", IS_INSTALLED, cwd=work)
            torchrun = [python.with_name("torchrun"), "--standalone", "--local-addr=127.0.0.1", "--nproc_per_node=2"]
            run(*torchrun, "-m", "fastai_distmetrics.check", cwd=work)
            if source == wheel:
                run(python, clone / "examples/demo.py", cwd=work)
            run(python, "-m", "pip", "uninstall", "-qy", "fastai_distmetrics", cwd=work)
            print(f"Installed and trained on 2 ranks: {source}", flush=True)
        if lowest:
            for_tests = ["pytest", "pytest-xdist", "hypothesis", "ipython", "tensorboard", "torcheval", "torchmetrics"]
            for_tests += ["wandb", "ipykernel"]
            run(python, "-m", "pip", "install", "-q", wheel, *pins, *for_tests, cwd=work)
            run(python.with_name("pytest"), "-q", "-n", "2", cwd=clone)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lowest", action="store_true")
    main(parser.parse_args().lowest)
