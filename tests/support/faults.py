"""Models and losses with a fault planted in each. Configs name them as targets."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn


class Times(nn.Module):
    def __init__(self, forward=1.0, backward=1.0):
        super().__init__()
        self.ahead, self.back = forward, backward

    def forward(self, values):
        return (values * self.back).sub((values * self.back).detach()) + values.detach() * self.ahead


class Loud(nn.Linear):
    def forward(self, values):
        return super().forward(values * 300) * 1000


class Masked(nn.Module):
    """Makes infinities that do no harm, as an attention mask does."""

    def forward(self, values):
        scores = values.masked_fill(torch.arange(values.shape[1]) > 3, -torch.inf)
        return values + scores.softmax(1).to(values.dtype)


class RootOfZero(nn.Module):
    def forward(self, values):
        return (values - values.detach()).sqrt() + values


def around(**middle):
    return nn.Sequential(OrderedDict(stem=nn.Linear(8, 8), mask=Masked(), **middle, head=nn.Linear(8, 3)))


def healthy():
    return around(norm=nn.BatchNorm1d(8), drop=nn.Dropout(0.2))


def forward_overflow():
    return around(loud=Loud(8, 8), norm=nn.LayerNorm(8))


def spreading_overflow():
    return around(loud=Loud(8, 8), next=nn.Linear(8, 8), norm=nn.LayerNorm(8))


def lasting_overflow():
    rest = nn.Sequential(*(nn.Linear(8, 8) for _ in range(9)))
    for layer in rest:
        nn.init.eye_(layer.weight)
    return around(loud=Loud(8, 8), rest=rest, norm=nn.LayerNorm(8))


class SteepGradient(nn.Module):
    """The identity, forward and backward, but the gradient is huge on the way."""

    def forward(self, values):
        for factor in (1e-4, 1e-4, 1e4, 1e4):
            values = Times(backward=factor)(values)
        return values


def backward_overflow():
    return around(steep=SteepGradient())


def root_of_zero():
    return around(root=RootOfZero())


def vanishing():
    return around(quiet=Times(backward=1e-7))


def hopelessly_vanishing():
    return around(quiet=Times(backward=1e-14))


def near_the_limit():
    return around(up=Times(forward=15000), norm=nn.LayerNorm(8))


def half_weights():
    return around().half()


def log_of_zero(output, target):
    return -F.one_hot(target, 3).mul(output.sigmoid()).log().mean()


def log_of_underflow(model, batch):
    """Each value is far above zero in fp32, and zero in fp16."""
    inputs, labels = batch
    outputs = model(inputs)
    return F.cross_entropy(outputs, labels) - 0.01 * (outputs - 25).sigmoid().log().mean()


def teacher_first(model, batch):
    inputs, labels = batch
    with torch.no_grad():
        model(inputs)
    return F.cross_entropy(model(inputs), labels)


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.head = nn.Linear(8, 8), nn.Linear(8, 3)

    def forward(self, values):
        return self.head(self.shared(self.shared(values).tanh()))


class Telling(nn.Module):
    """Its step logs the size, in bytes, of what it runs in."""

    def __init__(self):
        super().__init__()
        self.body, self.head, self.calls = nn.Sequential(nn.Linear(8, 8)), nn.Linear(8, 3), 0
        self.body[0].register_forward_pre_hook(self._count)

    def _count(self, *_):
        self.calls += 1

    def forward(self, values):
        return self.head(self.body(values).tanh())


def telling_step(model, batch):
    inputs, labels = batch
    calls, model.calls = model.calls, 0
    outputs, hidden = model(inputs), F.linear(inputs, inputs)
    seen = {
        "output": outputs,
        "weight_bytes": model.body[0].weight,
        "softmax": hidden.softmax(1),
        "layer_norm": F.layer_norm(hidden, hidden.shape[1:]),
        "embedding": F.embedding(labels * 0, hidden),
        "reductions": hidden.sum(),
    }
    sizes = {name: float(each.itemsize) for name, each in seen.items()}
    return {"loss": F.cross_entropy(outputs, labels), "calls": float(calls), **sizes}


def loss_of_its_dtype(output, target):
    return output.float().mean() * 0 + output.itemsize
