__version__ = "0.3.0"

from fastai_distmetrics.moved import __getattr__ as __getattr__
