"""Small models and data sets, as a user would write them. Configs name them as targets."""

import ctypes
import os
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import Dataset, IterableDataset, TensorDataset


def points(size=50, seed=0, poisoned=()):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(size, 8, generator=generator)
    labels = (inputs[:, :3] + 0.3 * torch.randn(size, 3, generator=generator)).argmax(1)
    inputs[list(poisoned)] = float("nan")
    return TensorDataset(inputs, labels)


def wrong_points():
    inputs, labels = points().tensors
    return TensorDataset(inputs, (labels + 1) % 3)


def listed_twice(named=False):
    """Each of 20 samples comes twice."""
    rows = [*points(20), *points(20)]
    return [{"x": x, "label": y} for x, y in rows] if named else rows


def images(size=24):
    generator = torch.Generator().manual_seed(0)
    return TensorDataset(torch.randn(size, 3, 6, 6, generator=generator), torch.arange(size) % 3)


def sentences(size=30, masked=()):
    """From one to twelve tokens count in each."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(11, (size, 12), generator=generator)
    counted = torch.randint(1, 13, (size, 1), generator=generator)
    targets = torch.where(torch.arange(12) < counted, tokens.roll(-1, 1), -100)
    targets[list(masked)] = -100
    return TensorDataset(tokens, targets)


def mlp(width=40, dropout=0.0, norm=False):
    middle = nn.BatchNorm1d(width) if norm else nn.Identity()
    return nn.Sequential(nn.Linear(8, width), middle, nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, 3))


def convnet():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Conv2d(8, 4, 3), nn.Flatten(), nn.Linear(16, 3))


def unseeded():
    torch.seed()
    return mlp()


class Language(nn.Module):
    def __init__(self, sparse=False, tied=False):
        super().__init__()
        self.embed = nn.Embedding(11, 6, sparse=sparse)
        self.mix = nn.Linear(6, 6)
        self.head = nn.Linear(6, 11, bias=False)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.mix(self.embed(tokens)).tanh())


class Branching(nn.Module):
    """Only some samples reach `rare`, and none reaches `never`."""

    def __init__(self):
        super().__init__()
        self.common, self.rare, self.never = nn.Linear(8, 3), nn.Linear(8, 3), nn.Linear(8, 3)

    def forward(self, inputs):
        outputs, chosen = self.common(inputs), inputs[:, :1] > 1.2
        return outputs + self.rare(inputs) * chosen if chosen.any() else outputs


def pass_counter():
    """It stands for the machine, so it lies where mpt neither sees it nor puts it back after a trial."""
    return ctypes.c_long()


class Sleeper(nn.Module):
    """Sleeps in place of computing, so its speed holds on a busy machine. `pace` is seconds a sample."""

    def __init__(self, pace, later=None, after=0, stall=None):
        super().__init__()
        self.inner, self.calls = mlp(), pass_counter()
        self.pace, self.later, self.after, self.stall = pace, later, after, stall

    def forward(self, inputs):
        self.calls.value += 1
        pace = self.later if self.later and self.calls.value > self.after else self.pace
        if self.training:
            time.sleep(
                pace[rank()] * len(inputs) + (0.3 if self.calls.value == self.stall and rank() == 0 else 0)
            )
        return self.inner(inputs)


class Cramped(nn.Module):
    """Rank 1 has memory for `room` samples at a time, from its `after`-th pass on."""

    def __init__(self, room, after=0):
        super().__init__()
        self.inner, self.room, self.after, self.calls = mlp(), room, after, pass_counter()

    def forward(self, inputs):
        self.calls.value += 1
        if rank() == 1 and self.calls.value > self.after and len(inputs) > self.room:
            torch.empty(2**60, dtype=torch.uint8)
        return self.inner(inputs)


def rank():
    return int(os.environ.get("RANK", 0))


class Numbered(Dataset):
    """Samples carry their index, and a random number drawn as augmentation would."""

    def __init__(self, size=50):
        self.inner = points(size)

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        inputs, label = self.inner[index]
        return {"inputs": inputs, "label": label, "index": index, "noise": torch.rand(())}


class Stream(IterableDataset):
    def __iter__(self):
        numbered = Numbered(1000)
        return (numbered[index] for index in range(len(numbered)))


def recording_step(model, batch, folder):
    """Writes down each training pass: its samples, their noise, and a draw of the model's own."""
    loss = F.cross_entropy(model(batch["inputs"]), batch["label"])
    line = repr((batch["index"].tolist(), batch["noise"].tolist(), torch.rand(()).item()))
    with open(Path(folder) / f"passes{rank()}.txt", "a") as file:
        print(int(model.training and _is_flat(model)), line, file=file)
    return loss


def _is_flat(model):
    """The weights move into one buffer when the trial is over and training starts."""
    return len({p.untyped_storage().data_ptr() for p in model.parameters()}) == 1


def scaled_step(model, batch, factor=1.0, only_rank=None):
    inputs, labels = batch
    loss = F.cross_entropy(model(inputs).float(), labels)
    return loss * factor if only_rank in (None, rank()) else loss


def logging_step(model, batch):
    inputs, labels = batch
    outputs = model(inputs)
    hits = torch.zeros(3, 3, dtype=torch.long).index_put_((labels, outputs.argmax(1)), torch.tensor(1), True)
    return {
        "loss": F.cross_entropy(outputs, labels),
        "size": inputs.abs().mean(),
        "sums": {"confusion": hits},
    }


def mean_iou(sums):
    confusion = sums["confusion"].double()
    return {"miou": (confusion.diag() / (confusion.sum(0) + confusion.sum(1) - confusion.diag())).mean()}


def token_step(model, batch):
    """NaN where every token is masked, as torch's own mean is."""
    tokens, targets = batch
    loss = F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
    return {"loss": loss, "weight": (targets != -100).sum()}


def sum_step(model, batch, value):
    """Every weight's gradient is `value`."""
    return sum(p.half().float().sum() for p in model.parameters()) * value


def rmsprop(groups, alpha=0.9):
    return torch.optim.RMSprop(groups, lr=0.01, alpha=alpha, momentum=0.5)


def halving(step, total_steps):
    return 0.5 ** (3 * step // total_steps)


def draw(model, folder, step):
    (folder / "weight.txt").write_text(f"{model.training} {next(model.parameters()).sum().item()}")


class Reentrant(nn.Module):
    """One layer under two reentrant checkpoints, so that its gradient arrives in two parts."""

    def __init__(self):
        super().__init__()
        self.first, self.twice = nn.Linear(8, 3), nn.Linear(3, 3)

    def forward(self, inputs):
        hidden = self.first(inputs)
        for _ in range(2):
            hidden = checkpoint(self.twice, hidden.tanh(), use_reentrant=True)
        return hidden


class Moving(nn.Module):
    """Moves a weight to new memory in each pass, as an RNN's flatten_parameters() does on a GPU."""

    def __init__(self):
        super().__init__()
        self.inner = mlp()

    def forward(self, inputs):
        self.inner[0].weight.data = self.inner[0].weight.data.clone()
        return self.inner(inputs)


def lazy():
    return nn.Sequential(nn.LazyLinear(5), nn.LazyBatchNorm1d(), nn.Linear(5, 3))


class Counting(nn.Module):
    """Keeps a number outside its buffers, and hands it to the state dict."""

    def __init__(self):
        super().__init__()
        self.inner, self.gain = mlp(), 1.0

    def forward(self, inputs):
        return self.inner(inputs) * self.gain

    def get_extra_state(self):
        return torch.tensor(self.gain)

    def set_extra_state(self, state):
        self.gain = state.item()


class Warming(nn.Module):
    """Its output grows with its training passes, which it counts in a dict of extra state."""

    def __init__(self):
        super().__init__()
        self.inner, self.passes = mlp(), 0

    def forward(self, inputs):
        self.passes += self.training
        return self.inner(inputs) * (1 + self.passes / 10)

    def get_extra_state(self):
        return {"passes": self.passes}

    def set_extra_state(self, state):
        self.passes = state["passes"]


def counting(gain):
    model = Counting()
    model.gain = gain
    return model


def own_sgd(groups, weight_decay):
    return torch.optim.SGD(groups, lr=0.1, momentum=0.9, weight_decay=weight_decay)


def adversarial_step(model, batch):
    inputs, labels = batch
    inputs = inputs.clone().requires_grad_()
    F.cross_entropy(model(inputs), labels).backward()
    model.zero_grad()
    return F.cross_entropy(model(inputs.detach() + 0.1 * inputs.grad.sign()), labels)


class Teaching(nn.Module):
    """Its teacher has no gradient, and follows the student."""

    def __init__(self):
        super().__init__()
        self.student = nn.Linear(8, 3)
        self.teacher = nn.Parameter(self.student.weight.detach().clone(), requires_grad=False)

    def forward(self, inputs):
        self.teacher.data.lerp_(self.student.weight.data, 0.5)
        return self.student(inputs)


def renormed():
    return nn.Sequential(nn.Embedding(11, 6, max_norm=1.0), nn.Linear(6, 11))


class Twins(nn.Module):
    """Autograd gives both weights one gradient, in the same memory."""

    def __init__(self):
        super().__init__()
        self.body = mlp()
        self.left, self.right = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3))

    def forward(self, inputs):
        return self.body(inputs) * (self.left.view(1, 3) + self.right.view(1, 3))
