def __getattr__(name: str) -> object:
    "The exports of release 0.1 have `LoopCallback` in a module of this name."
    if name != "LoopCallback":
        raise AttributeError(name)
    from fastai_distmetrics.loop.callback import LoopCallback

    return LoopCallback
