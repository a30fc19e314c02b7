"""How the streaming metrics read a batch."""

import math

import pytest
import torch
from fastai.losses import CrossEntropyLossFlat
from feeding import PassOn, fed, validated
from harness import distributed, run_ranks
from learners import assert_same, caught_warnings, make_learner
from sklearn import metrics as skm
from torch import nn

from fastai_distmetrics import all as dm

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")


def test_ignored_labels_in_multi_label():
    torch.manual_seed(0)
    pred, y = torch.randn(300, 3).half(), torch.randint(-1, 2, (300, 3))
    pred[y == -1] = math.nan
    f1, auc = fed([dm.StreamF1(None, ignore_index=-1), dm.StreamRocAuc(None, ignore_index=-1)], pred, y)
    columns = [(t[t >= 0], p[t >= 0].float()) for t, p in zip(y.T, pred.T, strict=True)]
    assert_same(f1.value, [skm.f1_score(t, p >= 0) for t, p in columns])
    assert_same(auc.value, [skm.roc_auc_score(t, p) for t, p in columns])


@pytest.mark.parametrize("cls", [dm.StreamF1, dm.StreamRocAuc])
def test_bad_input_never_gives_a_plausible_number(cls):
    pred = torch.randn(6, 3)
    for y in (
        torch.tensor([0, 1, 2, 0, 1, 3]),
        torch.tensor([0, 1, 2, 0, 1, -1]),
        torch.full((6, 3), 2),
        torch.full((6, 3), 0.5),
    ):
        with pytest.raises(ValueError, match="out of range"):
            _ = fed(cls(), pred, y).value
    with pytest.warns(UserWarning, match="not probabilities"):
        assert math.isnan(fed(cls(logits=False), pred * 9, (pred > 0).long()).value)
    for nan in (math.nan, -math.nan):
        for shape in ((6, 3), (6, 40), (6, 3, 2, 2)):
            spoilt = torch.randn(shape)
            spoilt[4, 1] = nan
            for y in (spoilt[:, 0] > 0, spoilt > 0):
                with pytest.warns(UserWarning, match="NaN"):
                    assert math.isnan(fed(cls(), spoilt, y).value)
    for shapes, cause in ((((2, 5, 5), (2, 5)), "pass axis=1 or axis=-1"), (((4, 3), (4, 2)), "no class axis")):
        with pytest.raises(ValueError, match=cause):
            fed(cls(), torch.randn(shapes[0]), torch.zeros(shapes[1]).long(), 1)
    with pytest.raises(ValueError, match="task changed"):
        fed(fed(cls(), pred, pred.argmax(1)), pred[:, :2], pred[:, 0] > 0)


def test_axis_settles_a_doubt():
    pred = torch.randn(4, 5, 5)
    for axis in (1, -1):
        assert fed(dm.StreamF1("micro", axis=axis), pred, pred.argmax(axis)).value == 1


def masks(*shape):
    torch.manual_seed(0)
    y = (torch.rand(shape) < 0.3).long()
    return torch.randn(shape) + 4 * y - 2, y


@pytest.mark.parametrize("shape", [(6, 8, 9), (6, 1, 8, 9), (6, 8, 9, 1), (6, 72)])
@pytest.mark.parametrize("target_shape", [None, (6, 1, -1, 9)])
def test_binary_masks(shape, target_shape):
    pred, y = masks(*shape)
    y = y.view(target_shape) if target_shape and len(shape) > 2 else y
    with caught_warnings() as said:
        value = fed(dm.StreamDice("binary", task="binary"), pred, y, 6).value
    assert value == pytest.approx(skm.f1_score(y.flatten(), pred.flatten() >= 0)) and not said


def test_a_task_that_the_shapes_allow_or_rule_out():
    pred, y = masks(30, 2)
    two = fed(dm.StreamF1("binary", task="binary"), pred, y[:, 1]).value
    assert two == pytest.approx(skm.f1_score(y[:, 1], pred.argmax(1)))
    one = fed(dm.StreamF1(task="multi-label"), pred[:, :1], y[:, :1]).value
    assert one == pytest.approx(skm.f1_score(y[:, 0], pred[:, 0] >= 0))
    for task, shape in (("binary", (6, 3)), ("multi-label", (6, 3)), ("multi-class", (6, 1)), ("multi-class", (6,))):
        with pytest.raises(ValueError, match=f"task='{task}' needs"):
            fed(dm.StreamF1(task=task), torch.randn(shape), torch.zeros(6))
    for options in ({"task": "multiclass"}, {"inputs": 0}, {"ignore_index": "void"}, {"ignore_index": [0.5]}):
        with pytest.raises((TypeError, ValueError), match=next(iter(options))):
            dm.StreamF1(**options)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.bfloat16])
@pytest.mark.parametrize(("shape", "axis"), [((40, 4), 1), ((6, 4, 3, 5), 1), ((6, 7, 4), -1)])
def test_one_hot_targets(shape, axis, dtype):
    torch.manual_seed(0)
    pred = torch.randn(shape)
    y = torch.randint(4, pred.select(axis, 0).shape)
    one_hot = nn.functional.one_hot(y).movedim(-1, axis).to(dtype)
    want = skm.f1_score(y.flatten(), pred.argmax(axis).flatten(), average="macro")
    assert fed(dm.StreamF1(axis=axis, task="multi-class"), pred, one_hot).value == pytest.approx(want)


def test_targets_that_are_not_one_hot_are_refused_unless_ignored():
    torch.manual_seed(0)
    pred, y = torch.randn(30, 3), torch.randint(3, (30,))
    one_hot = torch.eye(3)[y]
    for row in ([0, 0, 0], [1, 1, 0], [0.9, 0.1, 0], [1, 1, -1], [math.nan, 0, 0], [255, 255, 255]):
        one_hot[0] = torch.tensor(row)
        with pytest.raises(ValueError, match=r"1 label.*one-hot"):
            _ = fed(dm.StreamF1(task="multi-class", ignore_index=3), pred, one_hot).value
    keep = (y != 0) & (torch.arange(30) > 0)
    metric = fed(dm.StreamF1(task="multi-class", ignore_index=[0, 255]), pred, one_hot)
    assert metric.value == pytest.approx(skm.f1_score(y[keep], pred.argmax(1)[keep], average="macro"))


@pytest.mark.parametrize(
    ("lengths", "loss", "axis"),
    [
        ([7, 5, 3], lambda pred, y: pred.sum(), -1),
        ([7, 5, 3], lambda pred, y: pred.sum(), 1),
        ([5, 7], CrossEntropyLossFlat(), -1),
        ([5, 7], CrossEntropyLossFlat(axis=1), 1),
        ([5, 7], nn.CrossEntropyLoss(), 1),
    ],
)
def test_earlier_batches_or_the_loss_settle_the_axis_of_tokens(lengths, loss, axis):
    torch.manual_seed(0)
    batches = [(torch.randn(4, n, 5).movedim(-1, axis), torch.randint(5, (4, n))) for n in lengths]
    truth, guess = map(torch.cat, zip(*[(y.flatten(), p.argmax(axis).flatten()) for p, y in batches], strict=True))
    assert_same(validated(dm.StreamF1(), batches, loss), [skm.f1_score(truth, guess, average="macro")])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.float16])
def test_several_ignored_labels(dtype):
    torch.manual_seed(0)
    pred, y = torch.randn(90, 4).half(), torch.tensor([0, 1, 2, 3, 254, 255])[torch.randint(6, (90,))]
    options = {"ignore_index": (-100, 255, 254, 0)}
    metrics = [dm.StreamF1(**options), dm.StreamF1(ignore_index={-100, 255.0, 254})]
    for metric, keep in zip(fed(metrics, pred, y.to(dtype)), ((y > 0) & (y < 4), y < 4), strict=True):
        assert metric.value == pytest.approx(skm.f1_score(y[keep], pred.argmax(1)[keep], average="macro"))
    keep = (y > 0) & (y < 4)
    auc = fed(dm.StreamRocAuc(ignore_index=[254, 255]), pred[:, 0], torch.where(y < 4, y % 2, y).to(dtype))
    assert auc.value == pytest.approx(skm.roc_auc_score(y[y < 4] % 2, pred[y < 4, 0]))


def test_inputs_picks_a_head():
    torch.manual_seed(0)
    a, b, y_a, y_b = torch.randn(40, 3), torch.randn(40, 3), torch.randint(3, (40,)), torch.randint(3, (40,))
    batches = [({"a": a[s], "b": b[s]}, y_a[s], y_b[s]) for s in (slice(25), slice(25, 40))]

    def first(pred, y, _):
        return pred["a"], y

    metrics = [dm.StreamF1(inputs=first), dm.StreamF1(inputs=lambda p, _, y: (p["b"], y)), dm.StreamMCC(inputs=first)]
    want = [skm.f1_score(y, p.argmax(1), average="macro") for p, y in ((a, y_a), (b, y_b))]
    assert_same(validated(metrics, batches), [*want, skm.matthews_corrcoef(y_a, a.argmax(1))])
    assert metrics[2].counts is metrics[0].counts and all(metric.merge_plan() for metric in metrics)
    for metric, cause in ((dm.StreamF1(), "pick them with inputs="), (dm.StreamF1(inputs=lambda p, *yb: p), "a pair")):
        with pytest.raises(TypeError, match=cause):
            validated(metric, batches)


@pytest.mark.slow
def test_on_ranks_the_whole_validation_says_whether_scores_may_be_probabilities():
    """The second rank's only batch lies between 0 and 1, and for one metric so does the first rank's."""

    def run(rank):
        pred, y = masks(12, 4, 5)
        pred[8:] = pred[8:].sigmoid()
        squashed = dm.StreamF1(task="binary", inputs=lambda pred, y: (pred.sigmoid(), y))
        metrics = [dm.StreamDice(task="binary"), squashed]
        learn = make_learner(pred, y, PassOn(), nn.MSELoss(), 4, 4, metrics=metrics, cbs=dm.GatherMetrics())
        with distributed(learn), caught_warnings() as said:
            learn.validate()
            _, dice, f1 = learn.validate()
        assert dice == pytest.approx(skm.f1_score(y[4:].flatten(), pred[4:].flatten() >= 0)) and math.isnan(f1)
        return [text for text in said if text.startswith(("dice", "f1"))]

    (said,), others = run_ranks(2, run)
    assert said.startswith("f1 has no value") and "logits=False" in said and not others
