"""The table of items, labels for groups, and what the learner is left with."""

import gc
import pickle
import weakref
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from applications import LEARNERS, seeded
from fastai.callback.core import CancelBatchException, CancelValidException
from fastai.callback.data import PartialDL, WeightedDL
from fastai.callback.tracker import EarlyStoppingCallback
from fastai.data.block import CategoryBlock, DataBlock, TransformBlock
from fastai.data.core import TfmdDL
from fastai.data.load import SkipItemException
from fastai.data.transforms import IndexSplitter, parent_label
from fastai.learner import Learner
from fastai.losses import BCEWithLogitsLossFlat, MSELossFlat
from fastai.metrics import F1Score, accuracy, accuracy_multi, error_rate
from fastai.tabular.all import Categorify, Normalize, TabularDataLoaders, tabular_learner
from feeding import PassOn
from learners import On, classifier, raising, weights
from reporting import assert_close, classes, given, no_loss, quick, quiet
from sklearn import metrics as skm
from torch.utils import data

from fastai_distmetrics import all as dm
from fastai_distmetrics.all import dist_report, read_report


def test_a_classifier():
    pred, y = classes(21)
    vocab = np.array(["007", "NA", "$x_$"])
    report = dist_report(given(pred, y, [accuracy, dm.StreamF1()], vocab=list(vocab), shuffle=True))
    items = report.items
    assert list(items) == ["item", "target", "prediction", "confidence", "loss", "accuracy"]
    assert items.index.tolist() == items.item.tolist() == list(range(21))
    assert items.target.tolist() == vocab[y].tolist() and items.prediction.tolist() == vocab[pred.argmax(1)].tolist()
    losses = -pred.log_softmax(1)[range(21), y]
    assert_close(items.confidence, pred.softmax(1).amax(1))
    assert_close(items.loss, losses)
    assert report.worst(4).index.tolist() == losses.topk(4).indices.tolist()
    assert report.worst(3, "accuracy").index.tolist() == (losses * (pred.argmax(1) != y)).topk(3).indices.tolist()
    for wrong, message in [(["loss"], "pass by='loss'"), ([-1], "at least 0"), ([1, "f1"], "no value for a single")]:
        with pytest.raises(ValueError, match=message):
            report.worst(*wrong)
    assert report.worst(1, "confidence").index[0] == pred.softmax(1).amax(1).argmin()
    assert report.worst(1, "accuracy").accuracy.item() == 0 and report.worst(1, "accuracy", True).accuracy.item() == 1


def test_one_logit_many_labels_and_a_regression():
    pred, y = torch.tensor([[2.0, -1.0], [-3.0, 0.5]]), torch.tensor([[1.0, 1.0], [0.0, 0.0]])
    items = dist_report(given(pred, y, loss=BCEWithLogitsLossFlat(), vocab=["a", "b"])).items
    assert items.target.tolist() == ["a;b", ""] and items.prediction.tolist() == ["a", "b"]
    assert_close(items.confidence, torch.tensor([1.0, 0.5]).sigmoid())
    items = dist_report(given(pred[:, 1:], y[:, 1:], loss=BCEWithLogitsLossFlat(), vocab=["no", "yes"])).items
    assert items.target.tolist() == ["yes", "no"] and items.prediction.tolist() == ["no", "yes"]
    items = dist_report(given(pred[:, :1], y[:, 0], dm.StreamRMSE(), MSELossFlat())).items
    assert items.drop(columns="item").to_dict("list") == {
        "target": [1, 0],
        "prediction": [2, -3],
        "loss": [1, 9],
        "rmse": [1, 3],
    }


def test_each_mask_has_its_dice_and_a_rightly_empty_one_has_none():
    pred, y = classes(9, 2, shape=(4, 4))
    pred[2, 0], y[2] = 99, 0
    report = dist_report(given(pred, y, dm.StreamDice("binary")))
    want = [skm.f1_score(y[i].ravel(), pred[i].argmax(0).ravel(), zero_division=np.nan) for i in range(9)]
    assert_close(report.items.dice_binary, want)
    assert report.worst(1, "dice_binary").index[0] == np.nanargmin(want)


def files_learner(root, names):
    def logits(file):
        return torch.tensor([int(file.stem) % 3 - 1.0, 0.1])

    files = [Path(root, "cat" if i % 2 else "dog", f"{i}.png") for i in names]
    splitter = IndexSplitter([at for at, i in enumerate(names) if i >= 4])
    block = DataBlock((TransformBlock(logits), CategoryBlock), get_y=parent_label, splitter=splitter)
    return quiet(Learner(block.dataloaders(files, bs=4, num_workers=0, device="cpu"), PassOn(), metrics=accuracy))


def test_files_are_named_and_matched_in_any_order_and_folder(tmp_path):
    learn = files_learner("here", range(30))
    dist_report(learn).save(tmp_path / "a.report")
    report = read_report(tmp_path / "a.report")
    assert [Path(name) for name in report.items.item] == list(learn.dls.valid_ds.items)
    assert quick(report, by=lambda file: file.parent.name).value.equals(quick(report, by="target").value)
    by_file = pd.Series({file: file.parent.name for file in learn.dls.valid_ds.items}).sort_index()
    assert quick(report, by=by_file).value.equals(quick(report, by=parent_label).value)
    elsewhere = dist_report(files_learner("/else/where", range(29, -1, -1)))
    assert (report.compare(elsewhere, by=np.arange(26) % 5, n_resamples=39).difference.abs() < 1e-12).all()
    with pytest.raises(ValueError, match=r"lacks 1 of them, such as 'cat/29\.png'"):
        report.compare(dist_report(files_learner("here", [*range(29), 31])))


def test_a_column_of_the_whole_data_frame_is_aligned_by_index():
    rng = np.random.default_rng(0)
    df = pd.DataFrame({"x": rng.normal(size=60), "y": rng.choice(["no", "yes"], 60)}, rng.permutation(60))
    df["site"] = rng.choice(["b", "a", None], 60)
    valid = rng.permutation(60)[:35].tolist()
    dls = TabularDataLoaders.from_df(df[["x", "y"]], y_names="y", cont_names=["x"], valid_idx=valid, bs=8, device="cpu")
    report = dist_report(quiet(tabular_learner(dls, layers=[3], metrics=accuracy)))
    rows = df.iloc[valid]
    assert report.items.item.tolist() == rows.index.tolist() and report.items.target.tolist() == rows.y.tolist()
    want = report.items.loss.groupby(rows.site.to_numpy(), dropna=False).mean()
    for by in (df.site, df.site.sort_index(), rows.site.tolist(), rows.site.astype("category")):
        got = quick(report, by=by).value.xs("loss", level="metric")
        assert got.index[:2].tolist() == ["a", "b"] and pd.isna(got.index[2])
        assert_close(got, want)
    report.items.sort_values("loss", inplace=True)
    report.add(truth=df.y, x=rows.x.to_numpy())
    assert report.items.truth.tolist() == report.items.target.tolist()
    assert report.items.x.tolist() == df.x[report.items.item].tolist()
    assert quick(report, by=df.site).index.names == ["site", "metric"]
    assert quick(report, by=report.items.target.iloc[::-1]).equals(quick(report, by="target"))
    with pytest.raises(ValueError, match="lacks 1 of the 35 items"):
        report.summary(by=df.site.drop(rows.index[0]))


def test_a_subset_is_named_by_its_indices_before_the_split():
    pred, y = classes(20)
    loader = data.DataLoader(data.Subset(data.TensorDataset(pred, y), [9, 2, 17, 5]), batch_size=3, shuffle=True)
    report = dist_report(given(pred, y), loader)
    assert report.items.item.tolist() == [9, 2, 17, 5] and report.items.target.tolist() == y[[9, 2, 17, 5]].tolist()
    assert quick(report, by=pd.Series(np.arange(20) > 8)).n.tolist() == [2, 2]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", sorted(set(LEARNERS) - {"skipped items", "drop_last"}))
def test_each_application_and_kind_of_loader(name):
    learn = quiet(seeded(name))
    want = learn.validate()
    report = dist_report(learn)
    assert_close(quick(report).value, want)
    assert_close(report.items.loss.mean(), want[0], 0.01 if name == "language model" else 1e-5)
    if name in ("vision", "tabular", "collab", "sorted text"):
        assert_close(report.items.loss, learn.get_preds(with_loss=True)[-1])


def test_labels_that_do_not_fit_are_refused():
    report = dist_report(given(*classes(10)))
    for by, message in [
        (range(9), "has 9 values, and the report has 10 items"),
        (pd.Series(range(50)), "50 values for 10 items, which have no names"),
        (pd.Series(range(10), range(5, 15)), "lacks 5 of the 10 items.*to_numpy"),
        (pd.Series(range(10), [0] * 10), "the label 0 twice"),
        ("site", "not a column"),
        (np.zeros((10, 2)), "not this ndarray"),
    ]:
        for argument in ("by", "clusters"):
            with pytest.raises((ValueError, TypeError), match=message):
                report.summary(**{argument: by})
    for options in ({"level": 95}, {"n_resamples": 10}, {"n_resamples": 1e3}, {"seed": None}):
        with pytest.raises(ValueError, match=next(iter(options))):
            report.summary(**options)


def test_the_user_may_add_columns_and_sort_but_not_drop_rows():
    report = dist_report(given(*classes(20)))
    want = quick(report, by=np.arange(20) < 7).value.tolist()
    report.items["early"] = np.arange(20) < 7
    report.items.sort_values("loss", inplace=True)
    assert quick(report, by="early").value.tolist() == want
    report.items = report.items.head()
    with pytest.raises(ValueError, match="have been changed"):
        report.summary()


def test_items_that_cannot_be_told_apart_are_refused():
    pred, y = classes(12)

    def skipping(item):
        if torch.equal(item, pred[1]):
            raise SkipItemException
        return item

    cancelling = On(before_batch=raising(CancelBatchException(), lambda learn: learn.iter == 1))
    for learn in (given(pred, y, after_item=skipping), given(pred, y).add_cb(cancelling)):
        with pytest.raises(ValueError, match="cannot tell which item is which"):
            dist_report(learn)
    with pytest.raises(RuntimeError, match="cancelled"):
        dist_report(given(pred, y).add_cb(On(before_batch=raising(CancelValidException()))))
    learn = given(pred, y, loss=no_loss)
    with pytest.raises(ValueError, match="needs targets"):
        dist_report(learn, [(pred,)])
    with pytest.raises(ValueError, match="no batch"):
        dist_report(learn, [])


def test_a_shuffle_that_hides_its_order_is_refused():
    class OwnOrder(TfmdDL):
        def sample(self):
            return super().sample()

    pred, y = classes(12)
    with pytest.raises(ValueError, match="OwnOrder shuffles"):
        dist_report(given(pred, y), OwnOrder(list(zip(pred, y, strict=True)), bs=4, shuffle=True, num_workers=0))


def test_the_learner_is_left_as_it_was_and_the_report_holds_none():
    f1 = dm.StreamF1()
    learn = classifier(metrics=[accuracy, f1, F1Score(average="macro")], cbs=EarlyStoppingCallback("accuracy"))
    learn.fit(1)
    learn.metrics[2].owner = learn

    def state():
        values = [learn.recorder.loss.value, *learn.metrics.attrgot("value"), *learn.recorder.values[0]]
        return values, list(learn.cbs), set(vars(learn)), torch.get_rng_state().tolist(), learn.model.training

    before = state()
    on_train = dist_report(learn, learn.dls.train)
    other = dist_report(learn, metrics=error_rate)
    assert state() == before and list(quick(other).index) == ["loss", "error_rate"] and len(on_train.items) == 16
    assert b"Learner" not in pickle.dumps(on_train)
    gone = weakref.ref(learn)
    learn = f1 = before = None
    gc.collect()
    assert gone() is None and quick(on_train).value.notna().all()


@pytest.mark.slow
@pytest.mark.parametrize("gathering", [False, True])
def test_a_report_in_the_middle_of_a_fit_changes_nothing(gathering):
    reports = []
    plain = classifier(norm=True, metrics=lambda pred, y: pred.mean())
    plain.fit(2)
    peek = On(after_step=lambda learn: reports.append(dist_report(learn)))
    learn = classifier(norm=True, metrics=lambda pred, y: pred.mean(), cbs=[peek, *[dm.GatherMetrics()] * gathering])
    learn.fit(2)
    assert np.array_equal(weights(learn), weights(plain)) and learn.recorder.values == plain.recorder.values
    assert_close(quick(reports[-1]).value, plain.recorder.values[-1][1:])


def test_the_plot_has_the_summary_s_points_and_its_text_as_it_is():
    report = dist_report(given(*classes(40), [accuracy]))
    by = ["$a_$"] * 20 + [None] * 17 + ["007"] * 3
    summary, (loss, _) = report.summary(by, n_resamples=50), report.plot(by, n_resamples=50).axes
    loss.figure.canvas.draw()  # which fails on "$a_$" as mathematics
    assert [tick.get_text() for tick in loss.get_yticklabels()] == ["$a_$ (n=20)", "007 (n=3)", "missing (n=17)"]
    rows, (lines, points) = summary.xs("loss", level="metric"), loss.collections
    assert_close(points.get_offsets()[:, 0], rows.value)
    assert_close(lines.get_segments()[0][:, 0], [rows.low.iloc[0], rows.high.iloc[0]])
    assert [ax.get_title() for ax in report.plot(n_resamples=50).axes] == ["loss", "accuracy"]
    report = dist_report(given(*classes(12, 2), dm.StreamRocAuc()))
    loss, auc = report.plot(["target", np.zeros(12, int)], level=0.5, n_resamples=3).axes
    assert [text.get_text() for text in (*loss.texts, *auc.texts)] == ["no value"]
    assert loss.get_yticklabels()[1].get_text().startswith("1, 0 (n=")


def test_a_series_that_may_have_been_reset_is_refused():
    pred, y = classes(20)
    order = np.random.default_rng(0).permutation(20)
    report = dist_report(given(pred, y), data.DataLoader(data.Subset(data.TensorDataset(pred, y), order), 20))
    whole, reset = pd.Series(y.numpy()), pd.Series(y.numpy()[order])
    for series in (whole, reset):
        with pytest.raises(ValueError, match=r"two ways.*by=series.to_numpy\(\).*by=report.items\['item'\].map"):
            report.summary(by=series)
    want = [-pred[y == label].log_softmax(1)[:, label].mean() for label in range(3)]
    for by in (reset.to_numpy(), report.items["item"].map(whole)):
        assert_close(quick(report, by).value, want)
    with pytest.raises(
        ValueError, match=r"lacks 8 of the 8 items.*to_numpy"
    ):  # a table need not be in the files' order
        dist_report(files_learner("here", range(12))).summary(by=pd.Series(range(8)))


@pytest.mark.parametrize("subset", [None, [9, 2, 17, 5, 11, 0]])
def test_a_shuffled_frame_s_index_is_not_taken_for_positions(subset):
    pred, y = classes(20)
    column = pd.Series(y.numpy(), np.random.default_rng(0).permutation(20))
    dataset = data.TensorDataset(pred, y)
    report = dist_report(given(pred, y), data.DataLoader(data.Subset(dataset, subset) if subset else dataset, 20))
    with pytest.raises(ValueError, match=r"only by position.*by=series.reset_index\(drop=True\)"):
        report.summary(by=column)
    assert quick(report, column.reset_index(drop=True)).value.tolist() == quick(report, "target").value.tolist()


def test_the_prediction_goes_by_the_loss_s_threshold():
    pred, y = torch.tensor([[0.95], [0.7], [0.2]]).logit(), torch.ones(3, 1)
    items = dist_report(given(pred, y, loss=BCEWithLogitsLossFlat(thresh=0.9), vocab=["no", "yes"])).items
    assert items.prediction.tolist() == ["yes", "no", "no"]
    assert_close(items.confidence, [0.95, 0.3, 0.8])


@pytest.mark.parametrize("sign", ["metric", "vocab", "activation"])
def test_a_yes_or_no_is_known_without_the_loss_s_name(sign):
    def own(pred, y):
        return torch.nn.functional.binary_cross_entropy_with_logits(pred, y)

    if sign == "activation":
        own.activation = torch.sigmoid
    options = {"metric": {"metrics": accuracy_multi}, "vocab": {"vocab": ["0", "1"]}}.get(sign, {})
    pred, y = torch.tensor([[2.0, -1.0], [-3.0, 0.5]]), torch.tensor([[1.0, 1.0], [0.0, 0.0]])
    items = dist_report(given(pred, y, loss=own, **options)).items
    assert items.target.tolist() == ["0;1", ""] and items.prediction.tolist() == ["0", "1"]
    items = dist_report(given(pred[:, :1], y[:, :1], loss=own, **options)).items
    assert items.prediction.astype(str).tolist() == ["1", "0"]


def test_several_keys_group_as_in_pandas():
    report = dist_report(given(*classes(40)))
    rng = np.random.default_rng(0)
    df = pd.DataFrame({"site": rng.choice(["b", "a", None], 40), "sex": rng.choice(["m", "f"], 40)})
    report.add(**df)
    want = report.items.groupby(["site", "sex"], dropna=False).loss.mean()
    for by in (["site", "sex"], [df.site, "sex"], df):
        got = quick(report, by).value.xs("loss", level="metric")
        assert got.index.to_frame(index=False).equals(want.index.to_frame(index=False))
        assert_close(got, want)
    assert quick(report, clusters=["site", "sex"]).equals(quick(report, clusters=df.site + df.sex))
    with pytest.raises(ValueError, match="by='age' is not a column"):
        report.summary(["site", "age"])


def test_a_mistaken_argument_is_answered_with_what_to_write():
    learn = given(*classes(24))
    report = dist_report(learn)
    for call, message in [
        (lambda: dist_report(learn.model), "must be a Learner, not a PassOn"),
        (lambda: dist_report(learn, learn.dls), r"dls\.valid"),
        (lambda: dist_report(learn, pd.DataFrame()), "test_dl"),
        (lambda: dist_report(learn, max_mib="1"), "a number of MiB"),
        (lambda: report.compare(learn), r"Pass dist_report\(learn\)"),
        (lambda: report.summary(clusters="patient"), r"clusters=df\['patient'\]"),
        (lambda: report.summary(np.zeros(99)), "pass the Series"),
    ]:
        with pytest.raises(TypeError if "learn" in message else ValueError, match=message):
            call()
    with pytest.warns(UserWarning, match=r"24 groups of 24 items.*pd\.cut"):
        quick(report, "loss")


def test_a_loader_that_draws_gives_every_item_once_in_its_place():
    pred, y = classes(30)
    items, wgts = list(zip(pred, y, strict=True)), np.linspace(0.1, 1, 30)
    for loader in (
        data.DataLoader(items, 8, sampler=data.WeightedRandomSampler(wgts, 30)),
        data.DataLoader(items, 8, sampler=data.RandomSampler(items, num_samples=9)),
        data.DataLoader(items, 8, sampler=[*range(30), 0]),
        WeightedDL(items, 8, wgts=wgts, shuffle=True, num_workers=0),
        PartialDL(items, 8, partial_n=9, shuffle=True, num_workers=0),
    ):
        assert_close(dist_report(given(pred, y), loader).items.loss, -pred.log_softmax(1)[range(30), y])
    chosen = data.DataLoader(items, 8, sampler=data.SubsetRandomSampler([4, 2, 9]))
    assert dist_report(given(pred, y), chosen).items.index.tolist() == [2, 4, 9]
    with pytest.raises(ValueError, match="draws some at random"):
        dist_report(given(pred, y), data.DataLoader(items, 8, sampler=[4, 4, 9, 2]))


def people(n, seed):
    rng = np.random.default_rng(seed)
    columns = {"x": rng.random(n), "y": rng.choice(["no", "yes"], n), "sex": rng.choice(["f", "m"], n)}
    return pd.DataFrame(columns | {"site": rng.choice(list("abc"), n)})


def learner_on(df, valid):
    dls = TabularDataLoaders.from_df(df, ".", [Categorify, Normalize], ["sex"], ["x"], "y", valid_idx=valid, bs=4)
    return quiet(tabular_learner(dls.cpu(), layers=[3]))


def test_a_column_is_matched_by_item_however_it_is_assigned():
    df, valid = people(30, 0), list(range(29, 9, -2))
    report = pickle.loads(pickle.dumps(dist_report(learner_on(df, valid))))
    report.items["site"] = df.site
    report.items[["sex", "x"]] = df[["sex", "x"]]
    report.items.insert(0, "y", df.y)
    report.items["is_hard"] = report.items.loss.sort_values() > 0.7
    assert report.items[list(df)].to_numpy().tolist() == df.loc[valid].to_numpy().tolist()
    report.items.loc[report.items.index < 4, "some"] = df.site
    assert report.items.some[:4].tolist() == df.site[valid[:4]].tolist()
    assert report.items[["loss"]].join(df.site).site.tolist() == df.site[valid].tolist()
    worst = report.worst(3).assign(again=df.site)
    assert worst.again.tolist() == df.site[worst.item].tolist()
    with pytest.raises(ValueError, match="lacks 10 of the 10 items"):
        report.items["count"] = pd.Series(range(10))
    assert report.items.groupby("site").loss.mean().to_frame().assign(n=df.site.value_counts()).n.notna().all()


def test_a_name_finds_a_column_of_the_loaders_own_table():
    df, valid = people(30, 0), list(range(29, 9, -2))
    report = dist_report(learner_on(df, valid))
    for name in ("sex", "site"):
        assert quick(report, name).equals(quick(report, df[name]))
    with pytest.raises(ValueError, match="pass the column itself"):  # the loader has only its normalised values
        quick(report, "x")


@pytest.mark.parametrize("n_test", [12, 30])
def test_the_training_tables_column_is_refused_for_a_test_set(n_test, tmp_path):
    df, test = people(30, 0), people(n_test, 1)
    learn = learner_on(df, list(range(10)))
    report = dist_report(learn, learn.dls.test_dl(test))
    for column in (test.site, test.site.map({"a": "b", "b": "c", "c": "a"}), pd.cut(test.x, 2)):
        assert quick(report, column).n.tolist() == column.value_counts().sort_index().tolist()
    report.save(tmp_path / "a.report")
    for refusing in (report, read_report(tmp_path / "a.report"))[: 2 if n_test == 12 else 1]:
        for column in (df.site, df.site == "a"):
            with pytest.raises(ValueError, match="another table"):
                quick(refusing, column)


def test_a_table_of_which_the_split_uses_a_part():
    df = people(40, 0)
    report = dist_report(learner_on(df[:30], list(range(10))))
    assert quick(report, df.site).equals(quick(report, "site"))
