import gc
import os

os.environ["MPLBACKEND"] = "agg"

import pytest
import torch
from gpus import SIMULATED, gpu
from hypothesis import HealthCheck, settings

from fastai_distmetrics.control.stop import forget_job

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("cuda"):
        needed = marker.kwargs.get("gpus", 1)
        if gpu.device_count() < needed:
            pytest.skip(f"needs {needed} GPU(s)")
        if SIMULATED and "real" in marker.kwargs:
            pytest.skip(f"the simulated GPU lacks {marker.kwargs['real']}")


def pytest_collection_finish():
    gc.freeze()  # a full collection takes 0.2 s once fastai is imported, and the profilers ask for one each fit


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _with_no_signal_left_over():
    yield
    forget_job()
