import torch
from torch import nn
from torch.utils.data import TensorDataset


def net():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))


def samples():
    inputs = torch.sin(torch.arange(160.0) ** 2).view(40, 4)
    return TensorDataset(inputs, (inputs[:, 0] > 0).long())
