"""Planted tensors and arrays are found under their holder's path, and named when they grow or run out."""

import gc
import re
import sys
import tracemalloc
import weakref
from collections import deque
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.hook import hook_output
from fastai.metrics import RocAuc
from harness import distributed, run_ranks
from learners import On, caught_warnings, classifier, raising
from planted import block
from torch.utils.checkpoint import checkpoint

from fastai_distmetrics.all import GatherMetrics, PeakMem, TraceMalloc, ValidateEvery, ValidateOn, memory_holders
from fastai_distmetrics.profiling import advice

MIB = 2**20
REST = "(other live tensors)"


class Keeper(Callback):
    def __init__(self, **held):
        vars(self).update(held)


def held(learn):
    """Whole MiB by holder, for the learner's own."""
    table = memory_holders(learn)
    assert list(table) == ["holder", "mib", "device", "has_graph"] and table.mib.is_monotonic_decreasing
    own = table[table.holder.str.match(r"learn\b") & (table.mib > 0.5)]
    return {row.holder: round(row.mib) for row in own.itertuples()}


@pytest.mark.slow
def test_every_part_of_the_learner():
    class Items:
        shared = [block(2)]

        def __init__(self):
            self.cache, self.frame = {0: (np.ones(3 * MIB, np.uint8), "x")}, pd.DataFrame({"a": np.ones(MIB // 2)})

        @lru_cache  # noqa: B019
        def load(self, i):
            return block(5)

    outputs = [block(6)]
    learn = classifier(metrics=RocAuc(), cbs=[Keeper(first=block(7)), Keeper(preds=deque([block(8)]))])
    learn.fit(1)
    learn.dls.train.dataset = Items()
    learn.dls.train.dataset.load(0)
    learn.model[0].register_forward_hook(lambda *args: outputs.append(None))
    hook_output(learn.model[2]).stored = block(9)
    learn.model[3].last = block(10)
    learn.model.extra = torch.nn.Parameter(torch.ones(11 * MIB // 4))
    learn.model.extra.grad = torch.ones(11 * MIB // 4)
    learn.opt.state[learn.model.extra]["average"] = block(12)
    learn.loss_func.func.weight = block(13)
    learn.metrics[0].preds.append(block(14))
    assert held(learn) == {
        "learn.dls.train.dataset.shared": 2,
        "learn.dls.train.dataset.cache": 3,
        "learn.dls.train.dataset.frame": 4,
        "learn.dls.train.dataset.load": 5,
        "learn.model[0]._forward_hooks": 6,
        "learn.cbs[3].first": 7,
        "learn.keeper.preds": 8,
        "learn.model[2]._forward_hooks": 9,
        "learn.model[3].last": 10,
        "learn.model": 22,
        "learn.opt.state": 12,
        "learn.loss_func.func": 13,
        "learn.metrics[0].preds": 14,
    }


@pytest.mark.slow
@pytest.mark.parametrize("n", [3, 30_000])
def test_shared_storage_counts_once_and_the_rest_is_one_row(n):
    def rest():
        return memory_holders(learn).query("holder == @REST").mib.sum()

    tensor, array, learn = block(4), np.ones(6 * MIB, np.uint8), classifier()
    gc.collect()
    before = rest()
    rows = [(tensor[i], array[i : i + 1], tensor[i].detach(), tensor.numpy()) for i in range(n)]
    twins = [torch.from_numpy(array), torch.from_numpy(array[5:]), tensor, rows]
    twins.append(twins)
    learn.add_cb(Keeper(rows=rows, twins=twins, own=[torch.ones(3 * MIB // n, dtype=torch.uint8) for _ in range(n)]))
    loose = block(20)
    assert held(learn) == {"learn.keeper.rows": 10, "learn.keeper.own": 3}
    assert rest() - before == pytest.approx(loose.nbytes / MIB - 4, abs=0.5)


@pytest.mark.slow
def test_a_graph_counts_to_its_holder_and_nothing_is_run():
    class Touchy:
        def __getattribute__(self, name):
            raise AssertionError(name)

        __iter__ = __len__ = __getitem__ = __bool__ = __eq__ = None

    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(block(3))
            ctx.other = block(2)
            return 2 * x

    def layer(x):
        runs.append(1)
        return (x * torch.ones(MIB)).exp().sum()

    learn, runs, touchy = classifier(), [], Touchy()
    touchy.inner = block(1)
    weight = learn.model[0].bias[0]
    kept = {"graph": layer(weight), "spent": layer(weight), "custom": Doubled.apply(weight), "touchy": touchy}
    kept |= {"checkpointed": checkpoint(layer, weight, use_reentrant=False), "detached": layer(weight).detach()}
    kept |= {"sparse": torch.ones(MIB // 2).to_sparse(), "meta": block(9, "meta"), "lazy": torch.nn.LazyLinear(3)}
    kept["spent"].backward(retain_graph=False, inputs=[weight])
    learn.add_cb(Keeper(**kept))
    sizes = {"graph": 8, "custom": 5, "touchy.inner": 1, "sparse": 6}
    assert held(learn) == {f"learn.keeper.{name}": mib for name, mib in sizes.items()} and len(runs) == 4
    has_graph = memory_holders(learn).set_index("holder").has_graph
    assert has_graph["learn.keeper.graph"] and not has_graph["learn.keeper.detached"] and not has_graph["learn.model"]


@pytest.mark.slow
@pytest.mark.parametrize(("detach", "cure"), [(False, "detach them"), (True, "already detached.*clear it each epoch")])
def test_the_warning_names_the_holder_that_grew_on_another_rank(detach, cure):
    def run(rank):
        def leak(learn):
            product = next(learn.model.parameters()).sum() * torch.ones(10 * MIB)
            learn.keeper.preds.append(product.detach() if detach else product.sum())

        def slower_leak(learn):
            learn.keeper.preds.append(block(20))

        cbs = [PeakMem(), Keeper(preds=[], larger=block(300)), On(after_train=leak if rank else slower_leak)]
        with caught_warnings() as said, distributed(classifier(8, cbs=cbs)) as learn:
            learn.fit(6)
        return said

    (text,), none = run_ranks(2, run)
    assert "on rank 1" in text and "learn.keeper.preds grew by 40 MiB" in text and not none
    assert re.search(cure, text)


@pytest.fixture
def script(monkeypatch):
    """A `__main__` with no file, as in a notebook."""
    module = ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", module)
    return module


def test_globals_are_named_if_they_are_the_users_and_the_learner_does_not_hold_them(script, monkeypatch):
    learn, kept = classifier(cbs=Keeper(preds=[block(2)])), [block(3)]
    vars(script).update(_=kept, Out={1: kept}, kept=kept, learn=learn, alias=learn.keeper.preds)
    exec("class Store:\n    pass\nstore = Store()", vars(script))
    script.store.features = {"a": np.ones(4 * MIB, np.uint8)}
    script.teacher = torch.nn.Linear(MIB // 4, 5, bias=False)
    for name, folder in (("helpers", "project"), ("library", "site-packages")):
        module = ModuleType(name)
        vars(module).update(__file__=str(Path.cwd() / folder / f"{name}.py"), cache=deque([block(6)]))
        monkeypatch.setitem(sys.modules, name, module)
    table = memory_holders(learn)
    ours = table[table.holder.str.match(r"(learn|__main__|helpers|library)\.") & (table.mib > 0.5)]
    assert dict(zip(ours.holder, ours.mib.round(), strict=True)) == {
        "learn.keeper.preds": 2,
        "__main__.kept": 3,
        "__main__.store.features": 4,
        "__main__.teacher": 5,
        "helpers.cache": 6,
    }


@pytest.mark.slow
def test_the_warning_names_a_global_list(script):
    script.kept = []
    with caught_warnings() as said:
        classifier(
            4, n_train=4, cbs=[PeakMem(), On(after_train=lambda learn: sys.modules["__main__"].kept.append(block(40)))]
        ).fit(5)
    assert any("__main__.kept grew by 40 MiB" in text for text in said), said


def test_a_steady_run_counts_no_holders():
    with mock.patch.object(advice, "holders_of", wraps=memory_holders) as counting:
        classifier(4, cbs=PeakMem()).fit(8)
    assert not counting.called


@pytest.mark.slow
@pytest.mark.parametrize(
    "allocate",
    [
        lambda learn: torch.empty(2**60, dtype=torch.uint8),
        lambda learn: np.empty(2**60, np.uint8),
        lambda learn: bytes(2**60),
        lambda learn: raising(torch.OutOfMemoryError("CUDA out of memory"))(learn),
    ],
)
def test_a_failed_allocation_gets_a_note_that_keeps_nothing_alive(allocate):
    def fail(learn):
        if (learn.epoch, learn.training, learn.iter) == (1, False, 5):
            learn.metrics[0].preds.append(block(400))
            allocate(learn)

    learn = classifier(metrics=RocAuc(), cbs=[PeakMem(), On(after_pred=fail)])
    with pytest.raises((RuntimeError, MemoryError, IndexError)) as caught:
        learn.fit(2)
    (note,) = caught.value.__notes__
    assert "rank 0, at epoch 1, validation step 5." in note and "shapes: [3, 5], [3]." in note
    assert int(re.search(r"cpu_used (\d+)", note)[1]) == pytest.approx(400, abs=10)
    assert re.search(r"400.0 MiB  cpu  learn.metrics\[0\].preds", note) and "StreamRocAuc" in note
    kept = weakref.ref(learn.metrics[0].preds.pop())
    assert kept() is None


@pytest.mark.slow
def test_only_the_rank_that_ran_out_gets_the_note_and_no_other_error_does():
    def run(rank):
        learn = classifier(cbs=[GatherMetrics(), PeakMem()])
        fail = On(after_pred=lambda learn: rank and torch.empty(2**60, dtype=torch.uint8))
        with distributed(learn), pytest.raises(RuntimeError, match="allocate") as caught:
            learn.get_preds(cbs=fail)
        with pytest.raises(RuntimeError, match="other") as other:
            learn.fit(1, cbs=On(after_pred=raising(RuntimeError("other"))))
        return [note.splitlines()[0] for e in (caught, other) for note in getattr(e.value, "__notes__", [])]

    assert run_ranks(2, run) == [[], ["PeakMem: out of memory on rank 1, in validation step 1."]]


@pytest.mark.parametrize(("nth", "name"), [(1, "valid"), (2, "other")])
def test_the_note_names_an_extra_validation_and_the_training_step(nth, name):
    passes = []
    start = On(before_validate=passes.append)
    fail = On(after_pred=lambda learn: len(passes) == nth and learn.iter == 1 and torch.empty(2**60))
    learn = classifier(cbs=[PeakMem(), ValidateEvery(2), ValidateOn("other", classifier().dls.valid), start, fail])
    with pytest.raises(RuntimeError, match="allocate") as caught:
        learn.fit(1)
    assert f"at epoch 0, evaluating '{name}' after 2 training steps, validation step 1." in caught.value.__notes__[0]


@pytest.mark.slow
def test_top_lines_gives_the_users_own_line():
    def leak(learn):
        kept.append(np.ones(5 * MIB, np.uint8))
        kept.append(pd.DataFrame({"a": np.zeros(MIB // 4)}).copy())

    kept, learn = [], classifier(4, n_train=4, cbs=[TraceMalloc(top=2), On(after_train=leak)])
    learn.fit(1)
    top, line = learn.trace_malloc.top_lines, leak.__code__.co_firstlineno
    assert list(top.line) == [f"{__file__}:{line + 1}", f"{__file__}:{line + 2}"]
    assert list(top.grew_mib.round()) == [5, 2]
    tracemalloc.start()
    try:
        with pytest.warns(UserWarning, match="already on, with one frame"):
            learn.fit(1)
    finally:
        tracemalloc.stop()
