"""Real loaders, and `get_preds`, on W ranks against one plain process."""

import numpy as np
import pandas as pd
import pytest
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
from harness import distributed, run_ranks
from learners import On, Trail, assert_same, classifier
from torch import nn
from torch.utils import data as tud

from fastai_distmetrics.all import GatherMetrics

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


@pytest.mark.parametrize("name", LEARNERS)
def test_fit_and_validate(name):
    def run(rank):
        with distributed(seeded(name).add_cb(GatherMetrics())) as learn:
            learn.fit(1, 1e-2)
            return list(learn.final_record[1:]), list(learn.validate()), learn.model.state_dict()

    ranks = run_ranks(2, run)
    plain = seeded(name)
    plain.model.load_state_dict(ranks[0][2])
    want = plain.validate()
    for in_fit, in_validate, _ in ranks:
        assert_same(in_fit, want)
        assert_same(in_validate, want)


def flat(nest):
    return [nest.tolist()] if isinstance(nest, torch.Tensor) else [leaf for part in nest or () for leaf in flat(part)]


def predictions(name, cbs):
    with distributed(seeded(name).add_cbs(cbs)) as learn:
        results = [
            learn.get_preds(with_input=True, with_loss=True, with_decoded=True),
            learn.get_preds(dl=learn.dls.valid.new(bs=16)),  # fewer batches than ranks
        ]
        if name == "vision":
            results += [learn.get_preds(dl=learn.dls.valid.new(shuffle=True))]  # each rank shuffles in its own way
            results += [learn.tta(n=2), learn.get_preds(dl=learn.dls.test_dl([0, 1, 2, 3, 4]))]
            assert "Total params" in learn.summary()
    return flat(results), [type(part).__name__ for part in results[0]]


@pytest.mark.parametrize("name", ["vision", "tabular", "sorted text"])
def test_get_preds_gives_all_rows_in_dataset_order(name):
    def run(rank):
        return predictions(name, [GatherMetrics(), On(after_fit=lambda learn: set_seed(rank))])

    want, types = predictions(name, [])
    for got, got_types in run_ranks(3, run):
        assert got_types == types
        assert_same(got, want, rtol=1e-4)


def test_each_rank_loads_only_its_own_batches():
    def run(rank):
        loaded, learn = [], classifier(10, bs=3, cbs=GatherMetrics())
        items = learn.dls.valid.dataset
        loader = DataLoader(range(10), bs=3, after_item=lambda i: loaded.append(i) or items[i])
        with distributed(learn):
            learn.validate(dl=loader)
        return loaded

    assert run_ranks(3, run) == [[0, 1, 2, 9], [3, 4, 5], [6, 7, 8]]


def test_a_distributed_sampler_hides_nothing():
    def run(rank):
        with distributed(classifier(metrics=Trail(), cbs=GatherMetrics())) as learn:
            items = learn.dls.valid.dataset
            sampler = tud.DistributedSampler(items)
            loaders = (
                tud.DataLoader(items, 4, sampler=sampler),
                tud.DataLoader(items, batch_sampler=tud.BatchSampler(sampler, 4, False)),
            )
            return [learn.validate(dl=loader) for loader in loaders]

    for got in run_ranks(2, run):
        assert_same(got, [classifier(metrics=Trail()).validate()] * 2)


def test_saved_predictions_are_numbered_as_in_one_process(tmp_path):
    def run(rank):
        with distributed(classifier(cbs=GatherMetrics())) as learn:
            learn.get_preds(save_preds=tmp_path)

    run_ranks(2, run)
    assert torch.equal(
        torch.cat([torch.load(tmp_path / str(i)) for i in range(6)]).softmax(1), classifier().get_preds()[0]
    )


def test_one_rank_can_go_on_alone_after_the_context():
    def run(rank):
        with distributed(classifier(metrics=[accuracy, Trail()], cbs=GatherMetrics())) as learn:
            learn.fit(1)
        if rank == 0:
            return list(learn.final_record[1:]), list(learn.validate()), len(learn.get_preds()[0])

    in_fit, alone, rows = run_ranks(2, run)[0]
    assert_same(alone, in_fit)
    assert rows == 23
