"""What the harness's fork server imports once, so that each rank starts in a fraction of a second."""

import gc
import importlib

for name in (
    "gpus",  # the simulated GPU, where it is asked for, comes before fastai
    *("fastai.vision.all", "fastai.text.all", "fastai.tabular.all", "fastai.collab", "fastai_distmetrics.all"),
    *("torch._dynamo", "torchmetrics", "torcheval.metrics", "hypothesis.strategies", "pytest"),
):
    importlib.import_module(name)
gc.freeze()  # a collection in a fork would copy every page
