"""The kernels of SyncBatchNorm and LSTM, which the CPU lacks. Importing this registers them."""

import torch

_kernels = torch.library.Library("aten", "IMPL")


def _kernel(func):
    _kernels.impl(func.__name__, func, "PrivateUse1")


def _others(x):
    return [0, *range(2, x.ndim)]


def _by_channel(values, x, default=None):
    return default if values is None else values.view(1, -1, *[1] * (x.ndim - 2))


@_kernel
def batch_norm_stats(x, eps):
    return x.mean(_others(x)), (x.var(_others(x), correction=0) + eps).rsqrt()


@_kernel
def batch_norm_gather_stats_with_counts(x, means, invstds, running_mean, running_var, momentum, eps, counts):
    n, shares = counts.sum(), (counts / counts.sum())[:, None]
    mean = (means * shares).sum(0)
    var = ((invstds**-2 - eps + (means - mean) ** 2) * shares).sum(0)
    if running_mean is not None:
        running_mean.data.lerp_(mean, momentum)
        running_var.data.lerp_(var * n / (n - 1), momentum)
    return mean, (var + eps).rsqrt()


@_kernel
def batch_norm_elemt(x, weight, bias, mean, invstd, eps):
    return (x - _by_channel(mean, x)) * _by_channel(invstd, x) * _by_channel(weight, x, 1) + _by_channel(bias, x, 0)


@_kernel
def batch_norm_backward_reduce(grad, x, mean, invstd, weight, *wanted):
    total, centred = grad.sum(_others(x)), (grad * (x - _by_channel(mean, x))).sum(_others(x))
    return total, centred, centred * invstd, total.clone()


@_kernel
def batch_norm_backward_elemt(grad, x, mean, invstd, weight, total, centred, counts):
    n = counts.sum()
    slope = (x - _by_channel(mean, x)) * _by_channel(invstd**2 * centred / n, x)
    return (grad - _by_channel(total / n, x) - slope) * _by_channel(invstd, x) * _by_channel(weight, x, 1)


def _lstm_cell(input_gates, hidden_gates, cell, *biases):
    gates = input_gates + hidden_gates + sum(bias for bias in biases if bias is not None)
    take, keep, new, show = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + take.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell, gates


_kernels.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
