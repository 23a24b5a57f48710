import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mpt.fastpath.check import choose_optimizations
from mpt.fastpath.head import chunked_cross_entropy
from mpt.fastpath.path import FastPath
from tests.support.tiny_lms import chat_batch, tiny_lm, with_lora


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


def footprint(lengths, architecture="llama", **settings):
    """The bytes that a LoRA pass keeps for its backward pass, and its largest tensor."""
    pytest.importorskip("peft")
    model = with_lora(tiny_lm(architecture, **settings))
    path, kept = FastPath(model), {}
    choose_optimizations(path)
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with LargestTensor() as largest, torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        path.token_losses(chat_batch(lengths)).losses.mean().backward()
    return sum(size for address, size in kept.items() if address not in weights), largest.size


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [("llama", {}), ("mistral", {"sliding_window": 8}), ("gemma3_text", {"sliding_window": 8})],
)
def test_memory_grows_no_faster_than_the_samples(architecture, settings):
    short, long = (footprint([size, size + 7], architecture, **settings) for size in (100, 1000))
    assert all(more <= 10.5 * less for more, less in zip(long, short, strict=True))


def test_memory_does_not_grow_with_the_vocabulary():
    assert footprint([100, 107], vocab_size=8_000) == footprint([100, 107], vocab_size=80_000)


@pytest.mark.parametrize("training", [True, False], ids=["a head that trains", "validation"])
def test_the_full_logits_never_exist(training):
    path = FastPath(tiny_lm("llama", vocab_size=80_000))
    choose_optimizations(path)
    with LargestTensor() as largest, torch.set_grad_enabled(training):
        losses = path.token_losses(chat_batch([100, 107]), predict=not training).losses
        if training:
            losses.mean().backward()
    assert largest.size <= path.model.lm_head.weight.numel() < len(losses) * 80_000 / 10
