"""The workloads in PyTorch, for `torch.compile`. Importing this needs torch."""

import torch
from torch.nn import functional


def softmax(x):
    return torch.softmax(x, -1)


def softmax_on_axis_1(x):
    return torch.softmax(x, 1)


def log_softmax(x):
    return torch.log_softmax(x, -1)


def capped_causal_softmax(scores):
    position = torch.arange(scores.shape[-1], device=scores.device)
    capped = torch.tanh(scores.float() / 50) * 50
    return softmax(torch.where(position[:, None] >= position, capped, -1e30)).to(scores.dtype)


def layer_norm_with_stats(x, scale, bias):
    variance, mean = torch.var_mean(x.float(), -1, correction=0, keepdim=True)
    inverse_deviation = torch.rsqrt(variance + 1e-5)
    return ((x.float() - mean) * inverse_deviation * scale + bias).to(x.dtype), mean, inverse_deviation


def layer_norm(x, scale, bias):
    return functional.layer_norm(x.float(), x.shape[-1:], scale, bias, 1e-5).to(x.dtype)


def rms_norm(x, scale):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6) * scale).to(x.dtype)


def add_rms_norm(x, residual, scale):
    total = x + residual
    return total, rms_norm(total, scale)


def group_norm_silu(images, scale, bias):
    normalised = functional.group_norm(images.permute(0, 3, 1, 2).float(), min(32, len(scale)), scale, bias, 1e-5)
    return functional.silu(normalised).permute(0, 2, 3, 1).to(images.dtype)


def cross_entropy(logits, labels):
    return functional.cross_entropy(logits.float(), labels.long())


def loss_and_gradient(logits, labels):
    gradient, loss = torch.func.grad_and_value(cross_entropy)(logits, labels)
    return loss, gradient


def softmax_backward(cotangent, x):
    return torch.func.vjp(softmax, x)[1](cotangent)


def layer_norm_backward(cotangent, x, scale, bias):
    return torch.func.vjp(layer_norm, x, scale, bias)[1](cotangent)


def rms_norm_backward(cotangent, x, scale):
    return torch.func.vjp(rms_norm, x, scale)[1](cotangent)
