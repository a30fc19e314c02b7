"""fastai callbacks for exact metrics, shared decisions and lossless histories on any number of ranks

Modules:

- `fastai_distmetrics.watchdog.watchdog`: When training hangs, name the rank and the line"""

__version__ = "0.2.0"

from fastai_distmetrics.moved import __getattr__ as __getattr__
