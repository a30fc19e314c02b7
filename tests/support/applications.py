"""A small learner for each of fastai's applications, and for each kind of loader."""

import numpy as np
import pandas as pd
import torch
from fastai.collab import CollabDataLoaders, collab_learner
from fastai.data.core import DataLoaders, Datasets, TfmdDL
from fastai.data.load import DataLoader, SkipItemException
from fastai.data.transforms import Categorize, ItemGetter
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.metrics import F1Score, accuracy, rmse
from fastai.tabular.all import Categorify, Normalize, TabularDataLoaders, tabular_learner
from fastai.text import all as text
from fastai.torch_core import set_seed
from fastai.vision import all as vision
from learners import Trail, classifier
from torch import nn
from torch.utils import data as tud

LSTM = {"emb_sz": 8, "n_hid": 8, "n_layers": 1}


def images():
    pixels = np.random.randint(0, 255, (31, 8, 8, 3), np.uint8)
    block = vision.DataBlock(
        (vision.ImageBlock, vision.CategoryBlock),
        get_x=lambda i: pixels[i],
        get_y=lambda i: i % 3,
        splitter=vision.IndexSplitter(range(8, 31)),
    )
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(144, 3))
    return Learner(block.dataloaders(range(31), bs=4, num_workers=2), model, metrics=[accuracy, Trail()])


def tabular():
    df = pd.DataFrame({"a": np.random.randn(45), "b": np.arange(45) % 4, "y": np.random.choice(["p", "q"], 45)})
    options = {"cat_names": ["b"], "cont_names": ["a"], "y_names": "y", "valid_idx": list(range(16, 45)), "bs": 4}
    dls = TabularDataLoaders.from_df(df, procs=[Categorify, Normalize], **options)
    return tabular_learner(dls, layers=[4], metrics=[accuracy, F1Score()])


def collab():
    df = pd.DataFrame({"user": np.arange(60) % 7, "item": np.arange(60) % 5, "rating": np.random.rand(60)})
    return collab_learner(CollabDataLoaders.from_df(df, valid_pct=0.45, seed=0, bs=4), n_factors=3, metrics=rmse)


def documents():
    return [(text.TensorText(torch.randint(2, 20, (3 + i * 7 % 11,))), i % 2) for i in range(29)]


def sorted_text():
    sets = Datasets(documents(), [[ItemGetter(0)], [ItemGetter(1), Categorize()]], splits=[range(8), range(8, 29)])
    dls = sets.dataloaders(bs=4, dl_type=text.SortedDL, before_batch=text.Pad_Chunk(), num_workers=0)
    model = text.get_text_classifier(text.AWD_LSTM, 20, 2, config={**text.awd_lstm_clas_config, **LSTM})
    return text.TextLearner(dls, model, loss_func=CrossEntropyLossFlat(), metrics=[accuracy, Trail()])


def language_model():
    # fastai's distributed training loader cannot collate a shorter last sequence, so there is none.
    tokens = [text.TensorText(torch.randint(2, 20, (n,))) for n in (109, 200)]
    loaders = [text.LMDataLoader([stream], bs=3, seq_len=9) for stream in tokens]
    model = text.get_language_model(text.AWD_LSTM, 20, config={**text.awd_lstm_lm_config, **LSTM})
    return text.LMLearner(DataLoaders(*loaders), model, loss_func=CrossEntropyLossFlat(), metrics=[accuracy, Trail()])


def with_valid(make_loader):
    def make():
        learn = classifier(metrics=[accuracy, Trail()])
        learn.dls.loaders[1] = make_loader(learn.dls.valid.dataset)
        return learn

    return make


def doubling_collate(items):
    x, y = tud.default_collate(items)
    return 2 * x, y


class Stream(tud.IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)

    def __len__(self):
        return len(self.items)


def skip_some(item):
    if item[0][0] > 0.8:
        raise SkipItemException
    return item


class TwoWays(nn.Linear):
    def forward(self, a, b):
        out = super().forward(a + b)
        return out.t().contiguous().t(), {"half": out[:, ::2]}


def tuples():
    items = [(torch.randn(5), torch.randn(5), torch.tensor(i % 3)) for i in range(23)]
    dls = DataLoaders(TfmdDL(items[:8], bs=4, num_workers=0), TfmdDL(items, bs=4, num_workers=0))

    class Both(Trail):
        def accumulate(self, learn):
            self.total = self.total / 2 + float(learn.pred[0][0, 1] + learn.pred[1]["half"][-1, 1] + learn.xb[1].sum())

    return Learner(dls, TwoWays(5, 3), lambda pred, y: nn.functional.cross_entropy(pred[0], y), metrics=Both())


LEARNERS = {
    "vision": images,
    "tabular": tabular,
    "collab": collab,
    "sorted text": sorted_text,
    "language model": language_model,
    "tuples": tuples,
    "drop_last": with_valid(lambda items: TfmdDL(items, bs=5, drop_last=True, num_workers=0)),
    "prebatched": with_valid(lambda items: DataLoader([tuple(b) for b in tud.DataLoader(items, 4)], bs=None)),
    "torch": with_valid(lambda items: tud.DataLoader(items, 4, collate_fn=doubling_collate, num_workers=1)),
    "torch batch_sampler": with_valid(lambda items: tud.DataLoader(items, batch_sampler=[[3], [0, 1, 2], [9, 8], [4]])),
    "iterable": with_valid(lambda items: tud.DataLoader(Stream(items), 4)),
    "skipped items": with_valid(lambda items: DataLoader(items, bs=4, after_item=skip_some)),
}


def seeded(name):
    set_seed(1)
    return LEARNERS[name]()
