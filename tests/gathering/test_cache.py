"""Validation batches are read once a fit, and nothing else changes."""

import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from applications import seeded
from fastai.callback.core import CancelValidException
from fastai.data.load import DataLoader
from fastai.metrics import F1Score, accuracy
from fastai.vision.all import Normalize, TensorImage, Transform, aug_transforms
from gpus import GPU
from harness import distributed, run_ranks
from learners import On, Trail, assert_same, caught_warnings, classifier, raising

from fastai_distmetrics.all import CacheValidation, GatherMetrics


def counted(cbs, **kwargs):
    learn, reads = classifier(**{"metrics": [accuracy, F1Score(average="macro"), Trail()], **kwargs}, cbs=cbs), []
    learn.dls.valid.after_item = lambda item: reads.append(1) or item
    return learn, reads


def rows(learn, epochs=3):
    learn.fit(epochs)
    return [list(row) for row in learn.recorder.values]


def test_one_read_a_fit_and_the_same_numbers_despite_changes_in_place():
    def spoil():
        return On(before_batch=lambda learn: learn.training or learn.x.mul_(2))

    learn, reads = counted([CacheValidation(), spoil()])
    assert rows(learn) == rows(counted([spoil()])[0]) and len(reads) == 23
    learn.fit(2)
    assert len(reads) == 46


def test_types_and_structure_are_kept():
    seen = []

    def dress(batch):
        x = TensorImage(batch[0].requires_grad_(), size=(2, 3))
        return {"x": x, "names": ["a"], "pair": (batch[1], 3)}, batch[1]

    def undress(learn):
        if not learn.training:
            seen.append(learn.x)
            learn.xb = (learn.x["x"].as_subclass(torch.Tensor),)

    learn = classifier(4, cbs=[CacheValidation(), On(before_batch=undress)])
    learn.dls.valid.after_batch = dress
    learn.fit(2)
    first, second = seen
    assert type(second["x"]) is TensorImage and second["x"].size == (2, 3) and not second["x"].requires_grad
    assert torch.equal(first["x"], second["x"]) and second["names"] == ["a"] and second["pair"][1] == 3


def test_a_set_over_the_budget_is_loaded_as_usual():
    learn, reads = counted([CacheValidation(max_mib=2.9)], n_valid=12)
    learn.dls.valid.after_batch = lambda batch: (batch[0], (batch[1], torch.zeros(2**18)))
    learn.add_cb(On(before_batch=lambda learn: learn.training or setattr(learn, "yb", learn.y[:1])))
    with caught_warnings() as said:
        learn.fit(3)
    (text,) = said
    assert len(reads) == 36 and "needs 4 MiB" in text


@pytest.mark.slow
def test_a_validation_cut_short_leaves_no_partial_cache():
    def cut():
        return On(
            after_batch=raising(
                CancelValidException(), lambda learn: (learn.training, learn.epoch, learn.iter) == (False, 0, 1)
            )
        )

    learn, reads = counted([CacheValidation(), cut()])
    assert rows(learn) == rows(counted([cut()])[0]) and len(reads) == 8 + 23


@pytest.mark.slow
def test_it_serves_only_its_own_loader():
    def swap():
        def event(learn):
            other = DataLoader(learn.dls.valid.dataset[:9], bs=2)
            assert len(learn.get_preds(dl=other, inner=True)[0]) == len(other.dataset)
            if learn.epoch == 1:
                learn.dls.loaders[1] = other

        return On(99, after_epoch=event)

    assert rows(counted([CacheValidation(), swap()])[0], 4) == rows(counted([swap()])[0], 4)


@pytest.mark.slow
@pytest.mark.parametrize("fails", [False, True])
def test_it_is_freed_when_the_fit_ends_and_never_exported(fails):
    refs = []

    def look(learn):
        learn.export()
        refs.append(weakref.ref(learn.cache_validation._caches["valid"].batches[0][1].tensor))
        if fails:
            raise OSError("x")

    learn = seeded("tabular").add_cb(CacheValidation())
    try:
        learn.fit(1, cbs=On(99, after_epoch=look))
    except OSError:
        assert fails
    assert b"_Kept" not in Path("export.pkl").read_bytes()
    assert [ref() for ref in refs] == [None]


@pytest.mark.slow
@pytest.mark.parametrize(("all_fit", "shuffle"), [(False, False), (False, True), (True, True)])
def test_ranks_keep_their_share_and_equal_one_process(all_fit, shuffle):
    metrics = [accuracy, F1Score(average="macro")] + ([] if shuffle else [Trail()])

    def run(rank):
        cbs = [CacheValidation(1 if all_fit or rank else 0), GatherMetrics()]
        learn, reads = counted(cbs, valid={"shuffle": shuffle}, metrics=metrics)
        with distributed(learn):
            return rows(learn)[-1][1:], len(reads), learn.model.state_dict()

    ranks = run_ranks(2, run)
    plain = classifier(metrics=metrics)
    plain.model.load_state_dict(ranks[0][2])
    for row, _, _ in ranks:
        assert_same(row, plain.validate())
    assert [n for _, n, _ in ranks] == ([12, 11] if all_fit else [36, 33 if shuffle else 11])


@pytest.mark.cuda
@pytest.mark.parametrize("device", [None, GPU])
def test_on_a_gpu(device):
    kept = []
    look = On(after_epoch=lambda learn: kept.append(learn.cache_validation._caches["valid"].batches[0][0].tensor))
    assert rows(counted([CacheValidation(device=device), look], device=GPU)[0]) == rows(counted([], device=GPU)[0])
    assert kept[0].device.type == GPU if device else kept[0].is_pinned()


def test_tensors_inside_other_objects_count_against_the_budget():
    learn, reads = counted(
        [CacheValidation(max_mib=1), On(before_batch=lambda learn: setattr(learn, "yb", learn.yb[:1]))], n_valid=4
    )
    learn.dls.valid.after_batch = lambda batch: (*batch, SimpleNamespace(extra=torch.zeros(2**19)))
    with pytest.warns(UserWarning, match="needs 3 MiB"):
        learn.fit(2)
    assert len(reads) == 8


class Scale(Transform):
    def __init__(self):
        super().__init__()
        self.options = {"by": 1.0}

    def encodes(self, x):
        return x * self.options["by"] if x.is_floating_point() else x


def by_setting(learn):
    learn.dls.valid.after_batch[-1].options["by"] = 1.0 + learn.epoch // 2


def by_a_new_transform(learn):
    if learn.epoch == 2:
        learn.dls.valid.after_item = lambda item: (item[0] * 2, item[1])


def by_batch_size(learn):
    learn.dls.valid.bs = 4 - learn.epoch // 2


@pytest.mark.slow
@pytest.mark.parametrize(("change", "size"), [(by_setting, 2), (by_a_new_transform, 1), (by_batch_size, 1)])
def test_it_loads_again_once_a_callback_has_changed_the_loader(change, size):
    def run(rank):
        results = []
        for cb in (GatherMetrics(), CacheValidation()):
            loads = []
            learn = classifier(metrics=Trail(), valid={"after_batch": Scale()}, cbs=[cb, On(before_epoch=change)])
            learn.dls.valid.after_iter = lambda loads=loads: loads.append(None)
            with distributed(learn):
                learn.fit(4)
            results.append(([list(row[1:]) for row in learn.recorder.values], len(loads)))
        return results

    for (want, _), (got, n_loads) in run_ranks(size, run):
        assert (got, n_loads) == (want, 2)


@pytest.mark.slow
def test_fastais_augmentations_are_no_change():
    learn, loads = seeded("vision").add_cb(CacheValidation()), []
    for transform in [*aug_transforms(), Normalize.from_stats([0.5] * 3, [0.2] * 3, cuda=False)]:
        learn.dls.add_tfms([transform], "after_batch")
    learn.dls.valid.after_iter = lambda: loads.append(None)
    with learn.no_bar(), learn.no_logging():
        learn.fit(3)
    assert len(loads) == 1
