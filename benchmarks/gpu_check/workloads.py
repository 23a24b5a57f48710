"""A Llama-shaped and a ResNet-shaped model, with data that they can learn. Nothing is downloaded.

`small` makes each one quick enough for a rehearsal on a CPU.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

CLASSES = 10
HEAD_WIDTH = 64
QUERIES_PER_KEY = 2


class LlamaBlock(nn.Module):
    """RMSNorm, rotary grouped-query attention and a SwiGLU feed-forward layer."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.query, self.output = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.key, self.value = (nn.Linear(width, width // QUERIES_PER_KEY, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, 3 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(3 * width, width, bias=False)

    def forward(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        normed = self.attention_norm(hidden)
        query, key, value = (
            layer(normed).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        query, key = (_rotated(heads, cos, sin) for heads in (query, key))
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        hidden = hidden + self.output(attended.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(hidden)
        return hidden + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    def __init__(self, vocabulary: int, width: int, depth: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.layers = nn.ModuleList(LlamaBlock(width) for _ in range(depth))
        self.norm = nn.RMSNorm(width, 1e-5)
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        frequencies = 1e4 ** -(torch.arange(0, HEAD_WIDTH, 2, device=tokens.device) / HEAD_WIDTH)
        angles = (torch.arange(tokens.shape[1], device=tokens.device)[:, None] * frequencies).repeat(1, 2)
        hidden, cos, sin = self.embedding(tokens), angles.cos(), angles.sin()
        for layer in self.layers:
            hidden = layer(hidden, cos, sin)
        return self.head(self.norm(hidden))


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    return (heads * cos + torch.cat([-second, first], dim=-1) * sin).to(heads.dtype)


class ResidualBlock(nn.Module):
    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *_convolution(channels, width, 3, stride), nn.ReLU(), *_convolution(width, width)
        )
        self.shortcut = nn.Sequential(*_convolution(channels, width, 1, stride) if stride > 1 else ())

    def forward(self, images: Tensor) -> Tensor:
        return F.relu(self.body(images) + self.shortcut(images))


def _convolution(channels: int, width: int, kernel: int = 3, stride: int = 1) -> tuple[nn.Module, nn.Module]:
    return nn.Conv2d(channels, width, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(width)


def llama(small: bool) -> nn.Module:
    """70M parameters."""
    return Llama(256, 128, 2) if small else Llama(8192, 768, 8)


def llama_data(small: bool, samples: int) -> TensorDataset:
    """Sequences that count through 200 tokens, each from a random start."""
    starts = torch.randint(200, (samples, 1), generator=torch.Generator().manual_seed(0))
    tokens = (starts + torch.arange(17 if small else 513)) % 200
    return TensorDataset(tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous())


def half_frozen_llama(small: bool) -> nn.Module:
    """The Llama with its feed-forward layers frozen, so that there are weights to stream."""
    model = llama(small)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.split(".")[-2] not in ("gate", "up", "down"))
    return model


half_frozen_llama_data = llama_data


def resnet(small: bool) -> nn.Module:
    """ResNet-18's layout."""
    widths = [8, 16] if small else [64, 64, 128, 128, 256, 256, 512, 512]
    blocks = [
        ResidualBlock(before, width, width // before)
        for before, width in zip([widths[0], *widths], widths, strict=False)
    ]
    stem = [*_convolution(3, widths[0], 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], CLASSES)]
    return nn.Sequential(*stem, *blocks, *head)


def resnet_data(small: bool, samples: int) -> TensorDataset:
    """Noise, tinted by a colour for each class."""
    generator, side = torch.Generator().manual_seed(0), 32 if small else 160
    labels = torch.randint(CLASSES, (samples,), generator=generator)
    colours = torch.randn(CLASSES, 3, 1, 1, generator=generator)
    return TensorDataset(torch.randn(samples, 3, side, side, generator=generator) + colours[labels], labels)
