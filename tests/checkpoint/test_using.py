"""`load_checkpoint` and `export_plain`."""

import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.training import GradientClip
from fastai.data.core import TfmdDL
from fastai.data.transforms import Normalize
from fastai.learner import load_learner
from fastai.metrics import F1Score, accuracy
from fastai.optimizer import OptimWrapper
from fastai.tabular.core import Categorify
from fastai.tabular.data import TabularDataLoaders
from fastai.tabular.learner import TabularLearner
from fastai.tabular.model import TabularModel
from fastai.torch_core import TensorImage
from harness import distributed, run_ranks
from learners import classifier, weights
from resumable import Break, Items, noisy_learner, run_script

import fastai_distmetrics.all as dm
from fastai_distmetrics.all import export_plain, load_checkpoint


def test_a_branch_goes_on_as_the_learner_itself_would():
    def normalised(learn):
        items = [(TensorImage(x), y) for x, y in zip(Items(16).x, Items(16).y, strict=True)]
        train = TfmdDL(items, 4, shuffle=True, num_workers=0, after_batch=Normalize(axes=0))
        learn.dls.loaders = [train, train.new(shuffle=False)]
        return learn

    trained, _ = run_script(".", lambda learn: normalised(learn).fit(2), Break(6))
    to_predict = load_checkpoint(normalised(noisy_learner(".", seed=1)))
    assert to_predict.opt is None and to_predict.validate() == trained.validate()

    branch = load_checkpoint(noisy_learner("other", seed=2), Path("models/checkpoint.pth").absolute(), with_opt=True)
    for learn in (trained, branch):
        for parameter in learn.model.parameters():
            parameter.grad = torch.ones_like(parameter)
        learn.opt.step()
    assert (weights(branch) == weights(trained)).all()


@pytest.mark.slow
def test_other_statistics_categories_or_labels_are_refused():
    def tabular(frame):
        columns = {"cat_names": ["c"], "cont_names": ["a"], "y_names": "y"}
        dls = TabularDataLoaders.from_df(frame, procs=[Categorify, Normalize], valid_idx=[0, 1], bs=4, **columns)
        return TabularLearner(dls, TabularModel([(3, 2)], 1, 2, []))

    def refused(**columns):
        learn = tabular(frame.assign(**columns))
        with pytest.raises(dm.CheckpointError, match="strict=False") as refusal:
            load_checkpoint(learn)
        assert (weights(load_checkpoint(learn, strict=False)) == weights(load_checkpoint(tabular(frame)))).all()
        return str(refusal.value)

    frame = pd.DataFrame({"a": [float(i) for i in range(6)], "c": list("pq" * 3), "y": list("mmnnmn")})
    tabular(frame).fit(1, cbs=dm.DistCheckpoint())
    assert "in the means of Normalize, so" in refused(a=frame.a + 5)
    assert "in the list of categories, so" in refused(c=list("qr" * 3))
    assert "in the vocab, so" in refused(y=list("nnoono"))


def test_a_file_of_release_0_2_and_files_that_do_not_fit():
    Path("models").mkdir()
    shutil.copy(Path(__file__).parents[1] / "fixtures/0.2/checkpoint.pth", "models")
    saved = torch.load("models/checkpoint.pth", weights_only=True)["model"]["0.weight"]
    assert load_checkpoint(noisy_learner("."), with_opt=True).model[0].weight.equal(saved)

    other = noisy_learner(".", width=6)
    before = weights(other)
    with pytest.raises(dm.CheckpointError, match=r"another model: the shape of 0.weight was \(8, 5\), and is \(6, 5\)"):
        load_checkpoint(other)
    assert (weights(other) == before).all()
    with pytest.raises(FileNotFoundError, match=r"no checkpoint at models/best\.pth"):
        load_checkpoint(other, "best")


@pytest.mark.parametrize(
    ("func", "options"),
    [
        (load_checkpoint, {"fname": 3}),
        (load_checkpoint, {"with_opt": "no"}),
        (export_plain, {"fname": ""}),
        (export_plain, {"learn": "a"}),
        (load_checkpoint, {"learn": None}),
    ],
)
def test_bad_arguments(func, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        func(**{"learn": noisy_learner(".")} | options)


def test_an_export_leaves_the_learner_as_it_is():
    learn = classifier(
        cbs=[dm.DistStop()], metrics=[dm.StreamF1()], opt_func=partial(OptimWrapper, opt=torch.optim.Adam)
    )
    learn.fit(1)
    before, rng_state = dict(vars(learn)), torch.get_rng_state()
    export_plain(learn)
    assert vars(learn).keys() == before.keys() and all(vars(learn)[name] is before[name] for name in before)
    assert learn.dist_stop in learn.cbs and learn.opt.opt.state and torch.get_rng_state().equal(rng_state)


def test_an_export_holds_no_validation_targets():
    learn = classifier(metrics=[F1Score(average="macro")])
    learn.fit(1)
    value = learn.metrics[0].value
    with pytest.warns(UserWarning, match="insecure"):
        served = load_learner(export_plain(learn))
    assert not served.metrics[0].targs and learn.metrics[0].value == value


class Shifts(dm.LoopCallback):
    def after_pred(self):
        self.learn.pred = self.pred + 1


def test_what_needs_us_is_left_out_unless_predictions_need_it():
    with pytest.raises(ValueError, match="Shifts changes its predictions"):
        export_plain(classifier(cbs=[Shifts()]))
    learn = classifier(cbs=[Callback()])
    learn.callback.score = dm.StreamF1()
    assert export_plain(learn).exists()
    learn.model.score = dm.StreamF1()
    with pytest.raises(ValueError, match=r"learn\.model refers to StreamF1"):
        export_plain(learn, "second.pkl")
    assert not Path("second.pkl").exists() and learn.callback in learn.cbs


SERVER = """
import sys, torch
sys.modules["fastai_distmetrics"] = None  # importing it raises
from fastai.learner import load_learner
x, expected = torch.load("expected.pt")
for name in ("inside", "outside", "in_fit"):
    learn = load_learner(name + ".pkl")
    assert [metric.name for metric in learn.metrics] == ["accuracy"] and hasattr(learn, "gradient_clip")
    preds = learn.get_preds(dl=learn.dls.valid.new([(row, 0) for row in x]), act=lambda pred: pred)[0]
    assert name == "in_fit" or torch.allclose(preds, expected, atol=1e-6)
"""


@pytest.mark.slow
def test_on_two_ranks_with_all_our_callbacks_and_loaded_without_the_package(tmp_path):
    def run(rank):
        folder = tmp_path / str(rank)
        metrics = [accuracy, dm.StreamF1(), *dm.metric_columns(dm.StreamRocAuc(average=None), range(3))]
        learn = classifier(path=folder, metrics=metrics, cbs=[GradientClip()])
        learn.logger = print  # and not a function of the tests
        given = {
            dm.ValidateEvery: (1,),
            dm.ValidateOn: ("other", learn.dls.valid),
            dm.LogRows: (id,),
            dm.NamedRun: ("all",),
            dm.RankZero: (Callback(),),
        }
        kinds = [
            kind for kind in map(vars(dm).get, dm.__all__) if isinstance(kind, type) and issubclass(kind, Callback)
        ]
        learn.add_cbs([kind(*given.get(kind, ())) for kind in kinds if kind is not dm.ColumnsCallback])
        exports = dm.LogRows(lambda row: export_plain(learn, folder / "in_fit.pkl"))
        with distributed(learn):
            learn.fit(1, cbs=exports)
            export_plain(learn, folder / "inside.pkl")
        export_plain(learn, folder / "outside.pkl")

        with distributed(classifier(path=learn.path, seed=1)) as other:
            assert (weights(load_checkpoint(other)) == weights(learn)).all()
        x = torch.randn(4, 5)
        return x, learn.model.eval()(x).detach()

    torch.save(run_ranks(2, run)[0], tmp_path / "0/expected.pt")
    assert not list(tmp_path.glob("1/*.pkl"))
    served = subprocess.run([sys.executable, "-c", SERVER], cwd=tmp_path / "0", capture_output=True, text=True)
    assert served.returncode == 0, served.stderr
