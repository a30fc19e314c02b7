"""Another set's columns are what one process gives for it."""

from pathlib import Path

import pytest
import torch
from applications import seeded
from fastai.callback.core import CancelEpochException
from fastai.learner import load_learner
from fastai.metrics import accuracy, error_rate
from harness import distributed, run_ranks
from learners import On, Trail, assert_same, caught_warnings, classifier, raising, table
from torchmetrics.classification import MulticlassHammingDistance

from fastai_distmetrics.all import CacheValidation, DistEarlyStopping, GatherMetrics, StreamF1, TorchMetric, ValidateOn


def part(learn, start, stop):
    return learn.dls.valid.new(learn.dls.valid.dataset[start:stop])


@pytest.mark.slow
@pytest.mark.parametrize(("size", "gathers"), [(1, False), (3, True)])
def test_several_sets_are_exact_and_the_metrics_still_describe_the_main_one(size, gathers):
    def make():
        return classifier(norm=True, metrics=[accuracy, Trail(), StreamF1(), accuracy])

    def run(rank):
        learn = make().add_cbs([GatherMetrics()] * gathers)
        with distributed(learn):
            learn.fit(2, cbs=[ValidateOn("a", part(learn, 0, 9)), ValidateOn("b", part(learn, 20, 22))])
        return table(learn)[-1], learn.model.state_dict(), learn.metrics[2].value, learn.metrics[2].per_class()

    ranks, plain = run_ranks(size, run), make()
    plain.model.load_state_dict(ranks[0][1])
    for row, _, f1, per_class in ranks:
        for name, dl in (("a", part(plain, 0, 9)), ("b", part(plain, 20, 22))):
            got = [row[f"{name}_{column}"] for column in ("loss", "accuracy", "trail", "f1", "accuracy_2")]
            assert_same(got, plain.validate(dl=dl))
        assert f1 == row["f1"]
        if gathers or size == 1:
            plain.validate()
            assert per_class.equals(plain.metrics[2].per_class())


def test_trackers_take_the_metrics_direction_whatever_the_set_is_called():
    metrics = [accuracy, error_rate, TorchMetric(MulticlassHammingDistance(3), name="off")]
    want = {"loss": True, "accuracy": False, "error_rate": True, "off": True}
    trackers = {name: DistEarlyStopping(f"lossy_{name}", patience=9) for name in want}
    learn = classifier(metrics=metrics, cbs=list(trackers.values()))
    learn.fit(3, cbs=ValidateOn("lossy", part(learn, 0, 15)))
    for name, tracker in trackers.items():
        assert tracker.minimises == want[name]
        assert tracker.best == (min if want[name] else max)(row[f"lossy_{name}"] for row in table(learn))


def test_a_cancelled_epoch_leaves_its_cells_empty():
    learn = classifier(cbs=On(after_train=raising(CancelEpochException, lambda learn: learn.epoch == 1)))
    learn.fit(2, cbs=ValidateOn("a", part(learn, 0, 5)))
    assert [row["a_loss"] == row["a_loss"] for row in table(learn)] == [True, False]


def test_mistakes_are_named():
    learn = classifier()
    with pytest.raises(ValueError, match="other than 'train' and 'valid'"):
        ValidateOn("valid", learn.dls.valid)
    for not_one in (learn.dls, iter(learn.dls.valid), None, torch.utils.data.TensorDataset(torch.ones(2))):
        with pytest.raises(TypeError, match="one loader"):
            ValidateOn("a", not_one)
    with pytest.raises(ValueError, match="Two ValidateOn callbacks are called 'a'"):
        learn.fit(1, cbs=[ValidateOn("a", learn.dls.valid), ValidateOn("a", learn.dls.valid)])
    learn.dls.n_inp = 1
    with pytest.raises(ValueError, match="with_labels=True"):
        learn.fit(1, cbs=ValidateOn("a", [(torch.ones(2, 5),)]))


def test_the_cache_has_one_budget_for_all_sets():
    learn, reads = classifier(cbs=CacheValidation(max_mib=(23 + 9) * 28 / 2**20)), []
    small, large = part(learn, 0, 5), part(learn, 0, 20)
    learn.dls.valid.after_item = small.after_item = large.after_item = lambda item: reads.append(1) or item
    with caught_warnings() as said:
        learn.fit(2, cbs=[ValidateOn("large", large), ValidateOn("small", small)])
    assert len(reads) == 23 + 5 + 2 * 20 and len(said) == 1 and "the set 'large' needs" in said[0]


@pytest.mark.filterwarnings("ignore:load_learner")
def test_an_export_holds_no_data_and_still_trains():
    learn = seeded("tabular")
    learn.add_cb(ValidateOn("big", [(torch.ones(10**6),)])).export()
    loaded = load_learner("export.pkl")
    loaded.dls = learn.dls
    with caught_warnings() as said:
        loaded.fit(1)
    assert Path("export.pkl").stat().st_size < 10**6 and any("has no loader" in text for text in said)
