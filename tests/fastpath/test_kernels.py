import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mpt.fastpath.attention import checked_varlen
from mpt.fastpath.check import choose_optimizations
from mpt.fastpath.head import chunked_cross_entropy
from mpt.fastpath.path import FastPath
from tests.support.tiny_lms import chat_batch, gradients_of, own_loss, tiny_lm, with_lora


@pytest.mark.parametrize("head_trains", [False, True])
def test_the_chunked_head_over_several_blocks(head_trains):
    torch.manual_seed(0)
    hidden = torch.randn(1100, 8, requires_grad=True)
    weight, bias = (torch.randn(shape, requires_grad=head_trains) for shape in [(1300, 8), (1300,)])
    logits = F.linear(hidden, weight, bias)
    targets, factors = torch.randint(1300, (1100,)), torch.randn(1100) / 30
    targets[:300] = logits.argmax(1)[:300]
    targets[-4:] = torch.tensor([0, 511, 512, 1299])
    inputs = [hidden, weight, bias] if head_trains else [hidden]
    losses, best = chunked_cross_entropy(hidden, weight, bias, targets, predict=True)
    found, expected = (
        (each, *torch.autograd.grad(each @ factors, inputs))
        for each in (losses, F.cross_entropy(logits, targets, reduction="none"))
    )
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
    assert torch.equal(best, logits.argmax(1))


class LargestTensor(TorchDispatchMode):
    """The most values in any tensor that an operator made, views aside."""

    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not func.is_view:
            self.size = max([self.size, *(t.numel() for t in tree_leaves(result) if torch.is_tensor(t))])
        return result


def footprint(lengths, **settings):
    """The bytes that a LoRA pass keeps for its backward pass, and its largest tensor."""
    pytest.importorskip("peft")
    model = with_lora(tiny_lm("llama", **settings))
    path, kept = FastPath(model), {}
    choose_optimizations(path)
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with LargestTensor() as largest, torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        path.token_losses(chat_batch(lengths)).losses.mean().backward()
    return sum(size for address, size in kept.items() if address not in weights), largest.size


def test_memory_grows_no_faster_than_the_samples():
    short, long = footprint([100, 107]), footprint([1000, 1007])
    assert all(more <= 10.5 * less for more, less in zip(long, short, strict=True))


def test_memory_does_not_grow_with_the_vocabulary():
    assert footprint([100, 107], vocab_size=8_000) == footprint([100, 107], vocab_size=80_000)


def stand_in_varlen(query, key, value, bounds, _, __, ___, *, scale, window_size):
    """torch's kernel needs a GPU. This has the signature of its oldest release, without grouped keys."""
    outputs = [
        F.scaled_dot_product_attention(
            *(part[start:end].transpose(0, 1) for part in (query, key, value)),
            is_causal=window_size == (-1, 0),
            scale=scale,
        )
        for start, end in itertools.pairwise(bounds.tolist())
    ]
    return torch.cat(outputs, 1).transpose(0, 1)


def test_a_variable_length_kernel_is_taken_only_if_it_is_right():
    def not_causal(*arguments, scale, window_size):
        return stand_in_varlen(*arguments, scale=scale, window_size=None)

    from torch.nn.attention.varlen import varlen_attn

    shapes = torch.device("cpu"), torch.float32, 4, 2, 8
    assert checked_varlen(stand_in_varlen, *shapes)
    assert not checked_varlen(not_causal, *shapes)
    assert not checked_varlen(varlen_attn, *shapes)


@pytest.mark.cuda
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_fast_path_on_a_gpu(dtype, lora):
    """In fp16 this takes the variable-length kernel, and Liger's, where the card has them."""
    model = tiny_lm("llama", hidden_size=64, head_dim=16)
    model = (with_lora(model) if lora else model).cuda()
    batch = {name: value.cuda() for name, value in chat_batch().items()}
    expected = gradients_of(model, own_loss(model, batch))
    path = FastPath(model)
    assert not choose_optimizations(path)
    with torch.autocast("cuda", torch.float16, enabled=dtype == torch.float16):
        loss = path.token_losses(batch).losses.mean()
    found = gradients_of(model, loss)
    assert all((found[name] - value).norm() < 0.05 * value.norm() for name, value in expected.items())
