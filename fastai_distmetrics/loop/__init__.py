from fastai_distmetrics.old_exports import stored_class

__getattr__ = stored_class  # in the exports of release 0.1, `LoopCallback` is in a module of this name
