"""Real loaders, and `get_preds`, on W ranks against one plain process."""

import pytest
import torch
from applications import LEARNERS, seeded
from fastai.data.load import DataLoader
from fastai.metrics import accuracy
from fastai.torch_core import set_seed
from harness import distributed, run_ranks
from learners import On, Trail, assert_same, classifier
from torch.utils import data as tud

from fastai_distmetrics.all import GatherMetrics


@pytest.mark.slow
def test_fit_and_validate():
    def fitted(name):
        with distributed(seeded(name).add_cb(GatherMetrics())) as learn:
            learn.fit(1, 1e-2)
            return list(learn.final_record[1:]), list(learn.validate()), learn.model.state_dict()

    by_rank = run_ranks(2, lambda rank: [fitted(name) for name in LEARNERS], timeout=180)
    for name, *ranks in zip(LEARNERS, *by_rank, strict=True):
        print(name)  # shown if it fails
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


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vision", "tabular", "sorted text"])
def test_get_preds_gives_all_rows_in_dataset_order(name):
    def run(rank):
        return predictions(name, [GatherMetrics(), On(after_fit=lambda learn: set_seed(rank))])

    want, types = predictions(name, [])
    for got, got_types in run_ranks(3, run):
        assert got_types == types
        assert_same(got, want, rtol=1e-4)


@pytest.mark.slow
def test_each_rank_loads_only_its_own_batches():
    def run(rank):
        loaded, learn = [], classifier(10, bs=3, cbs=GatherMetrics())
        items = learn.dls.valid.dataset
        loader = DataLoader(range(10), bs=3, after_item=lambda i: loaded.append(i) or items[i])
        with distributed(learn):
            learn.validate(dl=loader)
        return loaded

    assert run_ranks(3, run) == [[0, 1, 2, 9], [3, 4, 5], [6, 7, 8]]


@pytest.mark.slow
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


@pytest.mark.slow
def test_saved_predictions_are_numbered_as_in_one_process(tmp_path):
    def run(rank):
        with distributed(classifier(cbs=GatherMetrics())) as learn:
            learn.get_preds(save_preds=tmp_path)

    run_ranks(2, run)
    assert torch.equal(
        torch.cat([torch.load(tmp_path / str(i)) for i in range(6)]).softmax(1), classifier().get_preds()[0]
    )


@pytest.mark.slow
def test_one_rank_can_go_on_alone_after_the_context():
    def run(rank):
        with distributed(classifier(metrics=[accuracy, Trail()], cbs=GatherMetrics())) as learn:
            learn.fit(1)
        if rank == 0:
            return list(learn.final_record[1:]), list(learn.validate()), len(learn.get_preds()[0])

    in_fit, alone, rows = run_ranks(2, run)[0]
    assert_same(alone, in_fit)
    assert rows == 23
