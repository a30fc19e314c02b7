"""Say at once what `make gpu` lacks in this interpreter. pytest imports every test file, even to run a few tests."""

import sys
from importlib.util import find_spec

PACKAGE = ["torch", "fastai", "accelerate", "cloudpickle", "filelock", "psutil"]
TESTS = ["pytest", "hypothesis", "torchmetrics", "torcheval", "IPython", "jupyter_client"]


def problem() -> str | None:
    if missing := [name for name in PACKAGE + TESTS if find_spec(name) is None]:
        command = f"{sys.executable} -m pip install {' '.join(missing)}"
        return f"make gpu needs {', '.join(missing)}, which {sys.executable} lacks. Run: {command}"
    import torch

    if not torch.cuda.is_available():
        return f"torch {torch.__version__} finds no GPU here. `make simgpu` runs the same tests on a simulated one."
    return None


if __name__ == "__main__":
    sys.exit(problem())
