"""fastai callbacks for exact metrics, shared decisions and lossless histories on any number of ranks

Modules:

- `fastai_distmetrics.gathering.gather`: Every metric, on every rank, as one process would give it"""

__version__ = "0.4.0.dev0"

from fastai_distmetrics import old_exports as old_exports
