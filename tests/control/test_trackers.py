"""Direction, learning rates, the weights that are kept, and the name that W&B looks for."""

import resource
import signal
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from fastai import metrics as fm
from fastai.callback.core import Callback
from fastai.callback.tracker import EarlyStoppingCallback, SaveModelCallback
from fastai.learner import load_learner, mk_metric
from fastai.metrics import accuracy
from harness import distributed, run_ranks
from learners import Fixed, On, caught_warnings, classifier, scripted, table, weights
from torchmetrics import KLDivergence

from fastai_distmetrics.all import (
    DistEarlyStopping,
    DistReduceLROnPlateau,
    DistSaveModel,
    GatherMetrics,
    RankZero,
    TorchMetric,
    ValidateEvery,
)
from fastai_distmetrics.core.names import higher_by_name


def regret(pred, y, scale=1):
    return scale * (1 - accuracy(pred, y))


def error_free(pred, y):
    return accuracy(pred, y)


regret.higher_is_better, error_free.higher_is_better = False, True


@pytest.mark.parametrize("train_metrics", [False, True])
def test_the_metric_is_asked_before_its_name(train_metrics):
    def inputs(pred, y):
        return torch.eye(3)[y], pred.softmax(1)

    metrics = [error_free, partial(regret, scale=2), TorchMetric(KLDivergence(), name="gap", inputs=inputs)]
    want = {"error_free": max, "regret": min, "gap": min}
    if train_metrics:
        want = {f"{phase}_{name}": best for name, best in want.items() for phase in ("train", "valid")}
    trackers = [DistEarlyStopping(name, patience=9) for name in want]
    told = DistEarlyStopping(trackers[-1].monitor, np.greater, patience=9)
    learn = classifier(metrics=metrics, cbs=[*trackers, told])
    learn.recorder.train_metrics = train_metrics
    learn.fit(3)
    for tracker, best in zip([*trackers, told], [*want.values(), max], strict=True):
        assert tracker.minimises == (best is min)
        assert tracker.best == best(row[tracker.monitor] for row in table(learn))


def test_a_state_keeps_a_direction_that_only_the_metric_knows():
    first, second = DistEarlyStopping("regret"), DistEarlyStopping("regret", patience=2)
    classifier(metrics=regret, cbs=first).fit(1)
    second.load_state_dict(first.state_dict() | {"best": 0.0})
    assert second.state_dict()["minimises"]
    with caught_warnings() as said:
        classifier(metrics=regret, cbs=second).fit(9)
    assert (second.best, second.stopped_epoch, said) == (0, 1, [])


@pytest.mark.slow
def test_a_state_of_release_0_1_that_maximised_an_error_loads_and_starts_afresh():
    old = {"format": 1, "monitor": "MSE", "minimises": False, "best": 0.5, "best_epoch": 0, "wait": 1}

    def run(rank):
        saver = DistSaveModel("MSE")
        if rank == 0:
            saver.load_state_dict(old | {"best_file": "worst.pth"})
        assert saver.minimises
        learn = scripted(classifier(4, cbs=[saver, GatherMetrics()]), [3, 2, 4], "MSE")
        with distributed(learn), caught_warnings() as said:
            learn.fit(3)
        return saver.best, sum("saved under the other direction" in text for text in said)

    assert run_ranks(2, run) == [(2, 1), (2, 0)]
    with pytest.raises(ValueError, match="another direction"):
        DistSaveModel("MSE", np.less).load_state_dict(old | {"best_file": None})


@pytest.mark.parametrize("step", [1, 9])
def test_a_state_from_a_second_fit_can_be_loaded_inside_the_fit_that_resumes(step):
    """At step 1 the tracker still holds the first fit's best value, which it is about to forget."""
    states, series = [], [9]
    first = DistReduceLROnPlateau("score")
    learn = scripted(classifier(4, cbs=first), series)
    learn.fit(1)
    series[:] = [3, 2, 1]
    keep = On(
        after_batch=lambda learn: learn.training and learn.train_iter == step and states.append(first.state_dict())
    )
    learn.fit(3, cbs=keep)
    second = DistReduceLROnPlateau("score")
    load = On(before_epoch=lambda learn: states and second.load_state_dict(states.pop()))
    resumed = scripted(classifier(4, cbs=[second, load]), series)
    resumed.fit(3, start_epoch=step // 4)
    assert (second.best, resumed.opt.hypers[0]["lr"]) == (first.best, learn.opt.hypers[0]["lr"])
    assert (second.best, resumed.opt.hypers[0]["lr"]) == pytest.approx((3, 0.001))


def test_a_rate_below_min_lr_is_not_raised(capsys):
    learn = scripted(classifier(4, cbs=DistReduceLROnPlateau("score", min_lr=1e-3)), [1, 1])
    learn.fit(2, 1e-4)
    assert learn.opt.hypers[0]["lr"] == 1e-4 and "reducing" not in capsys.readouterr().out
    learn.splitter = lambda model: [list(model[0].parameters()), list(model[3].parameters())]
    learn.fit(2, [1e-4, 5e-3], reset_opt=True)
    assert [hypers["lr"] for hypers in learn.opt.hypers] == [1e-4, 1e-3]


def test_torchs_spelling_of_the_factor_is_refused():
    with pytest.raises(ValueError, match="pass factor=10"):
        DistReduceLROnPlateau(factor=0.1)
    assert DistReduceLROnPlateau(factor=1).factor == 1


@pytest.mark.parametrize(
    ("monitor", "ending"),
    [("f1_score", "Did you mean 'f1'?"), ("val_loss", "Did you mean 'valid_loss'?"), ("dice", "epoch_s.")],
)
def test_a_wrong_monitor_gets_a_guess(monitor, ending):
    with pytest.raises(ValueError) as raised:
        scripted(classifier(4, cbs=DistEarlyStopping(monitor)), [1], "f1").fit(1)
    assert str(raised.value).endswith(ending)


def test_under_a_schedule_no_reduction_is_claimed(capsys):
    learn = scripted(classifier(4, cbs=DistReduceLROnPlateau("score")), [1, 1, 1])
    learn.fit_one_cycle(2)
    out = capsys.readouterr().out
    assert "reducing" not in out and "the schedule sets lr on every batch" in out
    with caught_warnings() as said:
        learn.fit(3, cbs=On(before_batch=lambda learn: learn.opt.set_hyper("lr", 0.1)))
    assert len(said) == 1 and "undoes each reduction" in said[0]


class Swap(Callback):
    """Validates other weights than it trains."""

    def before_validate(self):
        self.model.get_parameter(next(iter(self.model.state_dict()))).data *= 0.5

    def after_validate(self):
        self.model.get_parameter(next(iter(self.model.state_dict()))).data *= 2


@pytest.mark.slow
def test_a_write_that_the_system_refuses_names_the_file_and_the_cause_on_every_rank():
    def run(rank):
        def limit(learn):
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))

        learn = classifier(4, cbs=[DistSaveModel(), GatherMetrics(), On(after_validate=limit)])
        learn.model.register_buffer("large", torch.zeros(10**5))
        with pytest.raises(OSError, match=r"File too large.*models/model\.pth"), distributed(learn):
            learn.fit(1)
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        return list(Path("models").iterdir())

    assert run_ranks(2, run) == [[], []]


class Uploader(Callback):
    """Does with `save_model` what `WandbCallback(log_model=True)` does, at the same moments."""

    order = 51

    def __init__(self):
        self.log_model, self.model_name = True, None

    def after_create(self):
        if not hasattr(self, "save_model"):
            self.learn.add_cb(SaveModelCallback(fname="model"))

    def after_fit(self):
        self.uploaded = self.save_model.last_saved_path


@pytest.mark.parametrize("how", ["first", "last", "add_cb", "fit"])
def test_wandb_finds_ours_and_overwrites_nothing(how):
    saver, uploader, states = DistSaveModel("score"), Uploader(), []
    cbs = {"first": [saver, uploader], "last": [uploader, saver]}.get(how, [uploader])
    learn = scripted(classifier(cbs=[*cbs, On(after_train=lambda learn: states.append(weights(learn)))]), [9, 1, 1])
    learn.add_cbs([saver] * (how == "add_cb")).fit(3, cbs=[saver] * (how == "fit"))
    assert uploader.uploaded == saver.last_saved_path == Path("models/model.pth")
    assert (weights(learn) == states[0]).all()
    assert (weights(classifier().load("model", with_opt=False)) == states[0]).all()
    if how == "fit":
        assert type(learn.save_model) is SaveModelCallback
    else:
        assert learn.save_model is learn.dist_save_model is saver


@pytest.mark.filterwarnings("ignore:load_learner")
def test_the_name_comes_and_goes_with_the_callback():
    first, second, fastais = DistSaveModel(), DistSaveModel(fname="b"), SaveModelCallback(fname="c")
    learn = classifier(cbs=[first, second])
    assert learn.save_model is second and learn.remove_cb(second).save_model is first
    assert not hasattr(learn.remove_cb(DistSaveModel), "save_model")
    assert learn.add_cbs([fastais, first]).save_model is fastais is learn.remove_cb(first).save_model
    old = load_learner(Path(__file__).parents[1] / "fixtures/0.1/learner.pkl")
    assert old.save_model is old.dist_save_model


def test_a_stop_in_the_state_ends_only_the_fit_that_it_is_loaded_into():
    series, states = [3, 1, 5, 7], []
    first = DistEarlyStopping("score")
    keep = On(99, after_epoch=lambda learn: states.append(first.state_dict()))
    scripted(classifier(cbs=[first, keep]), series).fit(4)
    assert first.stopped_epoch == 1

    inside = DistEarlyStopping("score")
    load = On(before_epoch=lambda learn: inside.load_state_dict(states[-1]))
    scripted(classifier(cbs=[inside, load]), [9] * 4).fit(4)
    assert (inside.reason, inside.stopped_epoch, inside.learn.epoch) == (first.reason, 1, 0)

    before = DistEarlyStopping("score")
    before.load_state_dict(states[-1])
    scripted(classifier(cbs=before), series).fit(4, start_epoch=2)
    assert (before.reason, before.best) == (None, 7)


def shrink(learn):
    next(learn.model.parameters()).data.mul_(0.5)


@pytest.mark.slow
def test_the_model_that_is_kept_is_the_one_that_scored():
    def run(rank):
        for changing in (Swap, lambda: On(after_epoch=shrink), lambda: On(after_validate=shrink)):
            for keeper, more in product(
                (DistSaveModel(), DistEarlyStopping(restore_best=True)), ([], [ValidateEvery(1)])
            ):
                learn = classifier(4, norm=True, cbs=[changer := changing(), keeper, *more])
                with distributed(learn), caught_warnings() as said:
                    learn.fit(2)
                    assert learn.remove_cb(changer).validate()[0] == pytest.approx(keeper.best) and not said
                learn.remove_cb(keeper)

    run_ranks(2, run)


@pytest.mark.parametrize("name", ["hd95", "val_err"])
def test_a_monitor_whose_direction_is_unknown_is_refused_before_the_first_step(name):
    learn = scripted(classifier(cbs=DistSaveModel(name)), [3, 1, 2], name)
    with pytest.raises(ValueError, match=r"comp=np.greater or comp=np.less"):
        learn.fit(3)
    assert not learn.recorder.losses
    learn.remove_cb(DistSaveModel).fit(3, cbs=(saver := DistSaveModel(name, np.less)))
    assert saver.best_epoch == 1


def test_fastais_metrics_all_have_a_direction():
    lower = [fm.error_rate, fm.mse, fm.rmse, fm.mae, fm.msle, fm.exp_rmspe, fm.HammingLoss(), fm.Perplexity()]
    higher = [fm.accuracy, fm.top_k_accuracy, fm.accuracy_multi, fm.foreground_acc, fm.FBeta(2)]
    names = (
        "F1Score RocAuc APScoreBinary CohenKappa MatthewsCorrCoef Jaccard Dice DiceMulti JaccardCoeff R2Score Recall"
    )
    names += " ExplainedVariance PearsonCorrCoef SpearmanCorrCoef BalancedAccuracy CorpusBLEUMetric Precision"
    higher += [getattr(fm, name)() for name in names.split()]
    found = [higher_by_name(mk_metric(metric).name) for metric in lower + higher]
    assert found == [False] * len(lower) + [True] * len(higher)


@pytest.mark.parametrize(
    "other", [lambda: DistSaveModel("train_loss"), lambda: DistSaveModel(at_end=True), SaveModelCallback]
)
def test_two_savers_with_one_file_are_refused(other):
    with pytest.raises(ValueError, match="both have the fname 'model'"):
        classifier(cbs=[DistSaveModel(), other()]).fit(1)
    assert not Path("models/model.pth").exists()
    classifier(cbs=[DistSaveModel(), DistSaveModel(every_epoch=True)]).fit(1)
    assert sorted(path.name for path in Path("models").iterdir()) == ["model.pth", "model_0.pth"]


@pytest.mark.parametrize("metrics", [[], [accuracy]])
@pytest.mark.parametrize("wrap", [RankZero, lambda cb: cb])
def test_an_evaluation_does_not_reach_fastais_trackers(metrics, wrap):
    saver, stopper = SaveModelCallback(), EarlyStoppingCallback("extra", patience=9)
    learn = classifier(4, metrics=metrics, cbs=[Fixed(extra=1.0), wrap(saver), stopper])
    learn.fit(1)
    shrink(learn)
    before = saver.best, Path("models/model.pth").read_bytes(), weights(learn).tolist()
    learn.validate(), learn.get_preds()
    assert (saver.best, Path("models/model.pth").read_bytes(), weights(learn).tolist()) == before
    learn.fit(1)
    assert Path("models/model.pth").read_bytes() != before[1]


def test_a_trackers_subclass_keeps_its_batch_events_in_a_validation():
    class Clamps(SaveModelCallback):
        def after_pred(self):
            self.learn.pred = self.pred.clamp(-0.1, 0.1)

    learn = classifier(4, cbs=[Fixed(extra=1.0), Clamps()])
    learn.fit(1)
    in_the_fit = learn.recorder.values[-1][1]
    assert learn.validate() == [in_the_fit]
