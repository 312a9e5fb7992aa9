"""CPU kernels for the ops that torch has on CUDA alone. An output that is None is zeroed."""

import math

import torch

FOR_THE_CPU = {"generator": None, "half_to_float": False, "device": torch.device("cpu")}  # arguments that must differ
KERNELS = {}


def _kernel(function):
    KERNELS[function.__name__] = function
    return function


# Attention


def _attention_weights(query, key, bias, is_causal, scale):
    scores = query @ key.mT * scale + (0 if bias is None else bias)
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    return scores.softmax(-1).masked_fill((scores == -math.inf).all(-1, keepdim=True), 0)


def _kept(weights, dropout, seed):
    return (torch.rand(weights.shape, generator=torch.Generator().manual_seed(int(seed))) >= dropout) / (1 - dropout)


@_kernel
def _scaled_dot_product_efficient_attention(query, key, value, bias, _, dropout=0.0, is_causal=False, *, scale=None):
    weights = _attention_weights(query, key, bias, is_causal, scale or query.shape[-1] ** -0.5)
    seed = torch.randint(1 << 62, ())
    return (weights * _kept(weights, dropout, seed) if dropout else weights) @ value, None, seed, None


@_kernel
def _scaled_dot_product_efficient_attention_backward(
    gradient, query, key, value, bias, _out, _sums, seed, _offset, dropout, _wanted, is_causal=False, *, scale=None
):
    scale = scale or query.shape[-1] ** -0.5
    weights = _attention_weights(query, key, bias, is_causal, scale)
    kept = _kept(weights, dropout, seed) if dropout else 1
    of_weights = gradient @ value.mT * kept
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
    return of_scores @ key * scale, of_scores.mT @ query * scale, (weights * kept).mT @ gradient, of_scores


# SyncBatchNorm


def _per_channel(values, like):
    return values.view(1, -1, *[1] * (like.dim() - 2))


def _over_samples(values):
    return values.transpose(0, 1).flatten(1)


@_kernel
def batch_norm_stats(values, eps):
    variance, mean = torch.var_mean(_over_samples(values), 1, correction=0)
    return mean, (variance + eps).rsqrt()


@_kernel
def batch_norm_gather_stats_with_counts(_, means, inverses, running_mean, running_variance, momentum, eps, counts):
    shares = (counts / counts.sum())[:, None]
    mean = (means * shares).sum(0)
    variance = ((inverses**-2 - eps + (means - mean) ** 2) * shares).sum(0)
    for running, value in ((running_mean, mean), (running_variance, variance * counts.sum() / (counts.sum() - 1))):
        if running is not None:
            running.lerp_(value, momentum)
    return mean, (variance + eps).rsqrt()


@_kernel
def batch_norm_elemt(values, weight, bias, mean, inverse, _eps):
    scaled = (values - _per_channel(mean, values)) * _per_channel(inverse * (1 if weight is None else weight), values)
    return scaled if bias is None else scaled + _per_channel(bias, values)


@_kernel
def batch_norm_backward_reduce(gradient, values, mean, inverse, *_):
    total = _over_samples(gradient).sum(1)
    weighted = _over_samples(gradient * (values - _per_channel(mean, values))).sum(1)
    return total, weighted, weighted * inverse, total


@_kernel
def batch_norm_backward_elemt(gradient, values, mean, inverse, weight, total, weighted, counts):
    centred = (values - _per_channel(mean, values)) * _per_channel(inverse**2 * weighted / counts.sum(), values)
    factor = _per_channel(inverse * (1 if weight is None else weight), values)
    return (gradient - _per_channel(total / counts.sum(), values) - centred) * factor


# Recurrent cells


def _biased(gates, bias):
    return gates if bias is None else gates + bias


@_kernel
def _thnn_fused_lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    enter, forget, new, leave = (_biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)).chunk(4, 1)
    enter, forget, new, leave = gates = enter.sigmoid(), forget.sigmoid(), new.tanh(), leave.sigmoid()
    cell = forget * cell + enter * new
    return leave * cell.tanh(), cell, torch.cat(gates, 1)


@_kernel
def _thnn_fused_lstm_cell_backward_impl(of_hidden, of_cell, old_cell, cell, gates, _has_bias):
    (enter, forget, new, leave), of_hidden = gates.chunk(4, 1), 0 if of_hidden is None else of_hidden
    of_cell = _biased(of_hidden * leave * (1 - cell.tanh() ** 2), of_cell)
    parts = (new * enter * (1 - enter), old_cell * forget * (1 - forget), enter * (1 - new**2))
    of_gates = torch.cat([*(of_cell * part for part in parts), of_hidden * cell.tanh() * leave * (1 - leave)], 1)
    return of_gates, of_cell * forget, of_gates.sum(0)


@_kernel
def _thnn_fused_gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    of_input, of_hidden = _biased(from_input, input_bias).chunk(3, 1), _biased(from_hidden, hidden_bias).chunk(3, 1)
    reset, update = ((of_input[at] + of_hidden[at]).sigmoid() for at in (0, 1))
    new = (of_input[2] + reset * of_hidden[2]).tanh()
    return new + update * (hidden - new), torch.cat([reset, update, new, hidden, of_hidden[2]], 1)


@_kernel
def _thnn_fused_gru_cell_backward(gradient, saved, _has_bias):
    reset, update, new, hidden, recurrent = saved.chunk(5, 1)
    of_new = gradient * (1 - update) * (1 - new**2)
    shared = of_new * recurrent * reset * (1 - reset), gradient * (hidden - new) * update * (1 - update)
    of_input, of_hidden = torch.cat([*shared, of_new], 1), torch.cat([*shared, of_new * reset], 1)
    return of_input, of_hidden, gradient * update, of_input.sum(0), of_hidden.sum(0)
