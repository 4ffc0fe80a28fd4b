"""torch's operations under `from_torch`: the values and gradients that torch gives."""

import types

import jax
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from quax_lora.torch import from_torch

X = np.random.default_rng(0).standard_normal((2, 4, 6, 7), np.float32)
LABELS = torch.tensor([1, -100, 3, 0, 2, 2, -100, 1])


class Function(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


class Rounding(torch.autograd.Function):
    @staticmethod
    def forward(context, x, factor):
        context.save_for_backward(x)
        context.factor = factor
        return x.round()

    @staticmethod
    def backward(context, grad):
        return grad * context.factor * context.saved_tensors[0], None


rounding = Rounding.apply


def changed(write):
    def fn(x):
        y = x * 1
        write(y)
        return y

    return fn


def tied(x):
    """Whole numbers, with the gradient of `x`."""
    return x - x.detach() + x.detach().round()


def long_attention(x, **options):
    q = x.repeat(1, 1, 90, 1) * torch.linspace(0, 1, 540)[:, None]
    return F.scaled_dot_product_attention(
        q, q[:, :2].sin(), q[:, 2:], enable_gqa=True, **options
    )


def recurrent(layer):
    module = Function(None)
    module.layer = layer
    module.forward = types.MethodType(lambda self, x: self.layer(x[0])[0], module)
    return module


torch.manual_seed(0)
SAME = {
    "overhanging pool": lambda x: F.avg_pool2d(x, 2, ceil_mode=True),
    "padded pool": lambda x: F.avg_pool2d(x, 3, (2, 3), 1, True),
    "pool of the inside": lambda x: F.avg_pool3d(x, 3, 2, 1, True, False),
    "short pool": lambda x: (
        F.avg_pool1d(x[0], 3) + F.avg_pool2d(x[0], 3, 3, 0, False, True, 2).sum()
    ),
    "at zero": lambda x: sum(
        f(x - x.detach()) for f in (F.logsigmoid, torch.abs, F.leaky_relu, F.elu)
    ),
    "at a bound": lambda x: (x - x.detach()).clamp(min=0) + x.clamp(-0.5, 0.5),
    "far out": lambda x: sum(f(100 * x) for f in (F.softplus, F.elu, F.selu, F.mish)),
    "std of equal entries": lambda x: (
        (x - x.detach() + 0.1).std(-1) + x.std(-1) + sum(torch.std_mean(0 * x))
    ),
    "std of nothing": lambda x: x[:0].detach().std(0).nan_to_num(7.0) + x,
    "distance to itself": lambda x: torch.cdist(x, x) + torch.cdist(x, x.relu(), 1),
    "many distances": lambda x: torch.cdist(tied(x).view(48, 7), tied(x).view(48, 7)),
    "certain probabilities": lambda x: F.binary_cross_entropy(
        x - x.detach() + (x > 0), (x > 1).float(), reduction="none"
    ),
    "probabilities": lambda x: F.binary_cross_entropy(x.sigmoid(), x.cos() ** 2),
    "ties": lambda x: tied(x).max(1)[0] + tied(x).min(1, True)[0][:, 0] + tied(x).max(),
    "ties in a pool": lambda x: F.max_pool2d(tied(x), 2),
    "write, repeated index": changed(
        lambda y: y.__setitem__((slice(None), [1, 1, 2]), y[:, [1, 1, 2]] + y[:, :1])
    ),
    "integer power": lambda x: x * ((x * 0 + 3).long() ** 19 % 5 + (x.long() << 3)),
    "antialias": lambda x: sum(
        F.interpolate(x, (4, 9), mode=mode, antialias=True)
        for mode in ("bilinear", "bicubic")
    ),
    "custom backward": lambda x: rounding(x, 3),
    "custom backward, no_grad": lambda x: x * torch.no_grad()(rounding)(x, 3),
    "custom backward, on the CPU": lambda x: x * rounding(torch.tensor([2.2]), 3),
    "data": lambda x: x.data * x,
    "no_grad": lambda x: x * torch.no_grad()(lambda: x[0] + x.double().float())(),
    "write under no_grad": lambda x: F.cosine_similarity(x, x.sin()),
    "write to a slice": changed(lambda y: y[:, 1][0].mul_(3)),
    "write by mask": changed(lambda y: y.__setitem__(y > 0, 2)),
    "write, integer and list": changed(
        lambda y: y.__setitem__((0, slice(None), [1, 2]), y[1, :, :2] * 2)
    ),
    "integer and list": lambda x: x[0, :, [1, 2, 3, 5]],
    "integer, None and list": lambda x: x[None, :, 1, ..., [1, 2]],
    "type_as": lambda x: x.type_as(x.long()) + x,
    "softmax": lambda x: (
        F.softmax(x.half(), 1, dtype=torch.float32).round() + F.softmax(x)
    ),
    "gelu": lambda x: F.gelu(x) - 2 * F.gelu(x, approximate="tanh") + F.silu(x),
    "norms": lambda x: F.layer_norm(x, (6, 7)) + F.normalize(x, 1) + x.norm(),
    "norm of zero": lambda x: torch.linalg.vector_norm(x * 0, dim=1),
    "linear": lambda x: (
        F.linear(x, x[0, 0], x[0, 0, :, 0]) + F.linear(x, x[0, 0, 0])[..., None]
    ),
    "loss": lambda x: F.cross_entropy(x.reshape(8, -1), LABELS),
    "loss, each": lambda x: F.cross_entropy(x.reshape(8, -1), LABELS, reduction="none"),
    "loss, smooth": lambda x: F.cross_entropy(
        x.reshape(8, -1), LABELS, label_smoothing=0.1
    ),
    "padding's row": lambda x: F.embedding(torch.tensor([0, 1, 1]), x[0, 0], 1),
    "transposed groups": lambda x: F.conv_transpose2d(
        x, x.transpose(0, 1)[..., :3, :3], stride=2, groups=2
    ),
    "attention to nothing": lambda x: F.scaled_dot_product_attention(
        x, x, x, torch.ones(6, 6, dtype=bool).tril(-1)
    ),
    "long attention, causal": lambda x: long_attention(x, is_causal=True),
    "long attention, one mask": lambda x: long_attention(
        x, attn_mask=(torch.arange(1080) % 3 > 0).view(2, 1, 1, 540)
    ),
    "long attention, a bias each": lambda x: long_attention(
        x, attn_mask=x[:1, :, :1, :6].repeat(1, 1, 540, 90)
    ),
    "LSTM": recurrent(nn.LSTM(7, 5)),
}
REFUSED = {
    "ignores `padding_idx`": lambda x: F.embedding_bag(
        LABELS[None, 2:6], x.view(8, 42), padding_idx=0
    ),
    "only with a `size`": lambda x: F.interpolate(
        x, scale_factor=0.7, mode="bilinear", antialias=True
    ),
    "_ctc_loss": lambda x: F.ctc_loss(x[0], torch.ones(6, 2).long(), [4] * 6, [2] * 6),
    "another view": changed(lambda y: y.flatten().mul_(2)),
    "in place": changed(lambda y: y.detach().zero_()),
    "64 bits": lambda x: (x * 9).long() * 100_000 * 100_000 % 7,
    "need 64": lambda x: (x * 1e5).long() * (x * 1e5).long(),
    "integers need": lambda x: (x * 9).long() << 30,
    "module's integers": lambda x: (x * 9).long() ** 20,
    "cannot hold": lambda x: x[..., :1].long() % torch.tensor([2**40]),
    "`key`": lambda x: x + torch.bernoulli(torch.tensor([0.5])),
    "fail a check": lambda x: torch._check_tensor_all(x > 0) or x,
}


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize("name", SAME)
def test_same_as_torch(name):
    module = SAME[name] if isinstance(SAME[name], nn.Module) else Function(SAME[name])
    x = torch.tensor(X, requires_grad=True)
    wanted = module(x)
    weights = np.random.default_rng(1).standard_normal(wanted.shape).astype(np.float32)
    wanted.backward(torch.tensor(weights))

    params, apply = from_torch(module)
    # Differentiated from outside `jit`, a custom backward runs after the call.
    result, pullback = jax.vjp(jax.jit(lambda x: apply(params, x)["output"]), X)
    for ours, theirs in (result, wanted.detach()), (pullback(weights)[0], x.grad):
        tolerance = 1e-4 * max(1, theirs.abs().max().item())
        np.testing.assert_allclose(ours, theirs, 0, tolerance, equal_nan=False)


@pytest.mark.parametrize("complaint", REFUSED)
def test_refused(complaint):
    params, apply = from_torch(Function(REFUSED[complaint]))
    with pytest.raises(Exception, match=complaint):
        jax.block_until_ready(jax.jit(apply)(params, X))


def test_failed_check_stops_a_gradient_too():
    params, apply = from_torch(Function(lambda x: REFUSED["fail a check"](x).sum()))
    gradient = jax.jit(jax.grad(lambda x: apply(params, x)["output"]))
    np.testing.assert_array_equal(gradient(abs(X)), 1)
    with pytest.raises(Exception, match="fail a check"):
        gradient(X).block_until_ready()


@pytest.mark.parametrize("index", [-1, 42])
def test_index_out_of_range_gives_nan(index):
    indices = torch.full((8,), index)
    for fn in F.cross_entropy, lambda x, i: F.embedding(i, x):
        params, apply = from_torch(
            Function(lambda x, fn=fn: fn(x.view(8, 42), indices))
        )
        assert np.isnan(apply(params, X)["output"]).all()


def test_each_head_of_long_attention_has_its_own_dropout():
    attend = lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
    params, apply = from_torch(Function(attend))
    y = apply(params, np.ones((1, 2, 512, 1), "f"), key=jax.random.key(0))["output"]
    assert not np.allclose(y[0, 0], y[0, 1])
    np.testing.assert_allclose([y.mean(), y.std()], [1, 512**-0.5], atol=0.01)
