"""fastai callbacks for exact metrics, shared decisions and lossless histories on any number of ranks"""

__version__ = "0.4.0"

from fastai_distmetrics import old_exports as old_exports
