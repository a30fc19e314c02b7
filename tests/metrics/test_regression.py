"""The regression metrics against fastai's, scikit-learn and SciPy."""

import math

import fastai.metrics as fm
import pytest
import torch
from feeding import FLOATS, fed, validated
from learners import assert_same
from scipy.stats import pearsonr
from sklearn import metrics as skm

from fastai_distmetrics.all import StreamExplainedVariance, StreamPearson, StreamR2, StreamRMSE

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
ALL = StreamRMSE, StreamR2, StreamExplainedVariance, StreamPearson


def ours(pred, y, n_batches=3, **options):
    return [metric.value for metric in fed([cls(**options) for cls in ALL], pred, y, n_batches)]


def theirs(pred, y):
    flat = y.double().flatten().numpy(), pred.double().flatten().numpy()
    return [
        skm.mean_squared_error(*flat) ** 0.5,
        skm.r2_score(*flat),
        skm.explained_variance_score(*flat),
        pearsonr(*flat)[0],
    ]


@pytest.mark.parametrize(
    ("shape", "target_shape"), [((9, 1), (9,)), ((9, 3), (9, 3)), ((2, 1, 300, 300), (2, 300, 300))]
)
def test_pooled_outputs_are_flattened_as_fastais_are(shape, target_shape):
    torch.manual_seed(0)
    batches = [(y.view(shape) + torch.randn(shape) + 1, y) for y in 3 * torch.randn(2, *target_shape)]
    fastais = [fm.AccumMetric(fm.rmse.func), fm.R2Score(), fm.ExplainedVariance(), fm.PearsonCorrCoef()]
    assert_same(validated([cls(multioutput="pooled") for cls in ALL], batches), validated(fastais, batches))


@pytest.mark.parametrize("dtype", [*FLOATS, torch.uint8])
def test_any_type_of_number(dtype):
    torch.manual_seed(0)
    y = torch.randint(250, (300,), dtype=torch.uint8)
    pred = (y / 2 + 100 * torch.rand(300)).to(dtype)
    assert_same(ours(pred, y), theirs(pred, y), rtol=1e-12)


@pytest.mark.parametrize("n_batches", [1, 200])
def test_a_large_offset_and_a_tiny_error(n_batches):
    torch.manual_seed(0)
    y, noise = torch.randn(2, 200, dtype=torch.float64)
    assert_same(ours(1e9 + y + noise, 1e9 + y, n_batches), theirs(1e9 + y + noise, 1e9 + y), rtol=1e-6)
    pred = 1e6 * y + 1e-6 * noise
    assert ours(pred, 1e6 * y, n_batches)[0] == pytest.approx(theirs(pred, 1e6 * y)[0], rel=1e-12, abs=0)


def test_constants_and_too_few_values():
    y = torch.full((21,), 0.1, dtype=torch.float64)  # whose sums are rounded
    varied, half = torch.linspace(0, 1, 21), torch.full((21,), 0.5)
    assert_same(ours(y, y), theirs(half, half))
    assert_same(ours(varied, y)[1:], theirs(varied, half)[1:])
    assert_same(ours(y, varied), theirs(y, varied))
    assert_same(ours(torch.ones(1), torch.zeros(1), 1), [1, math.nan, math.nan, math.nan])
    assert_same(ours(y, torch.zeros(21), ignore_index=0), [math.nan] * 4)


def test_pixels_without_a_depth_are_left_out():
    torch.manual_seed(0)
    y = (50 + torch.randn(6, 9, 9)) * (torch.rand(6, 9, 9) < 0.7)
    pred = y + torch.randn(y.shape)
    assert_same(ours(pred, y, ignore_index=0), theirs(pred[y != 0], y[y != 0]), rtol=1e-10)


def test_bad_input():
    with pytest.raises(ValueError, match="a target for each prediction"):
        ours(torch.randn(6, 2), torch.randn(6))
    for bad in (math.nan, math.inf):
        with pytest.warns(UserWarning, match="NaN or infinite"):
            assert all(map(math.isnan, ours(torch.randn(3), torch.tensor([1, bad, 2]))))
