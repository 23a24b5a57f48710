"""Parts of users' models, steps and data sets that keep state or couple samples, and a plain loop."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset, default_collate

from tests.support import toys

WIDTH = 5
PASSES = 0


class PositionCache(nn.Module):
    def __init__(self):
        super().__init__()
        self.cached = 0
        self.register_buffer("waves", torch.zeros(1), persistent=False)

    def forward(self, x):
        if x.shape[1] > self.cached:
            self.cached, self.waves = x.shape[1], torch.arange(1.0, x.shape[1] + 1).sin()
        return x + self.waves


class HookOnce(nn.Linear):
    """Halves its gradient, through a hook that its first pass registers."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.hooked = False

    def forward(self, x):
        if not self.hooked:
            self.hooked = bool(self.weight.register_hook(lambda gradient: gradient / 2))
        return super().forward(x)


class Rare(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x):
        marked = x[:, :1] > 0.6
        return x + marked * super().forward(x) if marked.any() else x


class Stash(nn.Module):
    def forward(self, x):
        self.last = x
        return x


class RunningMean(nn.Module):
    """Exact over workers, which average it, but not over several passes."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(WIDTH))

    def forward(self, x):
        centred = x - self.mean
        self.mean.lerp_(x.detach().mean(0), 0.5)
        return centred


class WarmUp(nn.Module):
    def __init__(self):
        super().__init__()
        self.state = {"calls": 0}

    def forward(self, x):
        self.state["calls"] += 1
        return x * min(1, self.state["calls"] / 5)


class BufferWarmUp(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.calls += 1
        return x * (self.calls / 5).clamp(max=1)


class GlobalWarmUp(nn.Module):
    def __init__(self):
        super().__init__()
        global PASSES
        PASSES = 0

    def forward(self, x):
        global PASSES
        PASSES += 1
        return x * min(1, PASSES / 5)


class FirstBatchScale(nn.Module):
    scale = None

    def forward(self, x):
        if self.scale is None:
            self.scale = x.detach().abs().max()
        return x / self.scale


class ActNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift, self.ready = nn.Parameter(torch.zeros(WIDTH)), False

    def forward(self, x):
        if not self.ready:
            self.shift.data.copy_(-x.detach().mean(0))
            self.ready = True
        return x + self.shift


class Teacher(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.teacher = nn.Parameter(torch.zeros(WIDTH), requires_grad=False)

    def forward(self, x):
        self.teacher.data.lerp_(self.bias.data, 0.3)
        return super().forward(x) + self.teacher


class Follower(nn.Linear):
    """Its buffer starts equal to the bias that it follows, so no pass changes it before the first step."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.register_buffer("average", self.bias.detach().clone())

    def forward(self, x):
        self.average.lerp_(self.bias.detach(), 0.3)
        return super().forward(x) + self.average


class LateMean(nn.Module):
    """Its buffer first changes in the third pass."""

    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("mean", torch.zeros(WIDTH))

    def forward(self, x):
        self.calls += 1
        if self.calls == 3:
            self.mean.copy_(x.detach().mean(0))
        return x - self.mean


class Memory(nn.Module):
    """Holds the last pass's mean in a plain tensor."""

    def __init__(self):
        super().__init__()
        self.previous = torch.zeros(WIDTH)

    def forward(self, x):
        mixed, self.previous = x + self.previous, x.detach().mean(0)
        return mixed


class OwnNoise(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(5)

    def forward(self, x):
        return x + 0.3 * torch.randn(x.shape, generator=self.generator)


def clamped_gradient():
    layer = nn.Linear(WIDTH, WIDTH)
    layer.weight.register_hook(lambda gradient: gradient.clamp(-0.003, 0.003))
    return layer


# However a batch is divided, these give one device's result.
EXACT_LAYERS = {
    "position-cache": PositionCache,
    "hook-once": HookOnce,
    "rare": Rare,
    "stash": Stash,
    "idle-dropout": lambda: nn.Dropout(0.5).eval(),
    "idle-batch-norm": lambda: nn.BatchNorm1d(WIDTH).eval(),
}
OTHER_LAYERS = {
    "running-mean": RunningMean,
    "warm-up": WarmUp,
    "buffer-warm-up": BufferWarmUp,
    "global-warm-up": GlobalWarmUp,
    "first-batch": FirstBatchScale,
    "act-norm": ActNorm,
    "teacher": Teacher,
    "memory": Memory,
    "follower": Follower,
    "late-mean": LateMean,
    "spectral-norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    "clamped-gradient": clamped_gradient,
}
LAYERS = {**EXACT_LAYERS, **OTHER_LAYERS, "own-noise": OwnNoise, "dropout": nn.Dropout}


def model(layers=()):
    return nn.Sequential(nn.Linear(4, WIDTH), *(LAYERS[name]() for name in layers), nn.Linear(WIDTH, 3))


def mean_step(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def masked_step(model, batch):
    targets = batch[1].where(batch[1] != 1, -100)
    return {"loss": F.cross_entropy(model(batch[0]), targets), "weight": (targets != -100).sum()}


def slope_step(model, batch):
    inputs = batch[0].requires_grad_()
    (slope,) = torch.autograd.grad(model(inputs).tanh().sum(), inputs, create_graph=True)
    return (slope.square().sum(1) - 1).square().mean()


def in_place_step(model, batch):
    return mean_step(model, (batch[0].mul_(2), batch[1]))


def sum_step(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="sum") / 8


def contrastive_step(model, batch, noise=0.0):
    vectors = model(batch[0] + noise * torch.randn_like(batch[0]))
    return F.cross_entropy(vectors @ vectors.flip(1).T, torch.arange(len(vectors)))


def tiring_step(model, batch):
    """Runs out of memory on a whole batch, once the weights have moved into the trainer's one buffer."""
    if len(batch[0]) > 4 and len({p.untyped_storage().data_ptr() for p in model.parameters()}) == 1:
        torch.empty(2**60, dtype=torch.uint8)
    return contrastive_step(model, batch)


def noisy_step(model, batch):
    noise = torch.randn_like(batch[0])
    return F.mse_loss(model(batch[0] + noise), noise[:, :3])


class AnnealedStep:
    def __init__(self):
        self.calls = 0

    def __call__(self, model, batch):
        self.calls += 1
        return mean_step(model, batch) * min(1, self.calls / 5)


def reducing_step(model, batch):
    loss = mean_step(model, batch)
    torch.distributed.all_reduce(loss.detach().clone())
    return loss


EXACT_STEPS = ["mean_step", "masked_step", "slope_step", "in_place_step"]
OTHER_STEPS = ["sum_step", "contrastive_step", "AnnealedStep"]


class Samples(Dataset):
    def __init__(self, kind="plain", size=24):
        generator = torch.Generator().manual_seed(3)
        self.inputs = torch.randn(size, 4, generator=generator)
        self.kind, self.reads, self.memo, self.generator = kind, 0, {}, generator

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        inputs, label = self.inputs[index], index // 2 % 3
        if self.kind == "unreadable" and index % 8 in (2, 3, 5):
            return None
        if self.kind == "gap" and 12 <= index < 16:  # the second half of the second batch
            return None
        if self.kind == "memo":
            inputs = self.memo.setdefault(index, inputs * 2)
        if self.kind == "counting":
            self.reads += 1
            inputs = inputs * min(1, self.reads / 20)
        if self.kind == "own-generator":
            inputs = inputs + torch.randn(4, generator=self.generator)
        if self.kind == "in-place":
            inputs /= 2
        return inputs, label


EXACT_DATA = ["plain", "unreadable", "gap", "memo"]
OTHER_DATA = ["counting", "own-generator", "in-place"]


def collate(samples):
    return default_collate([sample for sample in samples if sample is not None])


def plain_loop(model, step, data, steps=5, batch_size=8, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)
    indices = itertools.cycle(range(len(data)))
    for _ in range(steps):
        optimizer.zero_grad()
        result = step(model, collate([data[next(indices)] for _ in range(batch_size)]))
        (result["loss"] if isinstance(result, dict) else result).backward()
        optimizer.step()
    return model


def shared_memory():
    net = model()
    net.transposed = net[0].weight.data.T
    return net


class LateWeight(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)

    def forward(self, x):
        if not hasattr(self, "gain"):
            self.gain = nn.Parameter(torch.ones(3))
        return super().forward(x) * self.gain


class Unfreezing(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.bias.requires_grad, self.calls = False, 0

    def forward(self, x):
        self.calls += 1
        self.bias.requires_grad = self.calls > 3
        return super().forward(x)


class Merging(nn.Linear):
    """Folds its adapter into a frozen weight in eval mode, as loralib does."""

    def __init__(self):
        super().__init__(4, 3)
        self.weight.requires_grad, self.merged = False, False
        self.adapter = nn.Parameter(torch.zeros(3, 4))

    def train(self, mode=True):
        if mode == self.merged:
            self.weight.data += -self.adapter.data if mode else self.adapter.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return F.linear(x, self.weight if self.merged else self.weight + self.adapter, self.bias)


def masked_where_rare():
    data = toys.points()
    inputs, labels = data.tensors
    labels[inputs[:, 0] > 1.2] = -100
    return data


def table():
    return nn.Embedding(11, 11, sparse=True)


def tagged():
    net = model()
    net[0].weight.rate = 0.5
    return net


def tagged_sgd(groups):
    weights = [weight for group in groups for weight in group["params"]]
    return torch.optim.SGD([{"params": [weight], "lr": getattr(weight, "rate", 0.1)} for weight in weights])


class Decaying(torch.optim.Optimizer):
    """Counts its steps where `keeps` says."""

    def __init__(self, groups, keeps):
        super().__init__(groups, {"lr": 0.1})
        self.keeps, self.count = keeps, 0

    @torch.no_grad()
    def step(self):
        self.count += 1
        for weight in (weight for group in self.param_groups for weight in group["params"]):
            history = self.state[weight].setdefault("history", set() if self.keeps == "set" else [])
            (history.add if self.keeps == "set" else history.append)(len(history))
            weight -= 0.1 * weight.grad / (self.count if self.keeps == "attribute" else len(history))
