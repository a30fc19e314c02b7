__version__ = "0.1.0"

from fastai_distmetrics.moved import __getattr__ as __getattr__
