import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mpt.fastpath.check import choose_optimizations
from mpt.fastpath.head import chunked_cross_entropy
from mpt.fastpath.norms import norm_forwards
from mpt.fastpath.path import FastPath
from mpt.precision.modules import keep_fp32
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


@pytest.mark.parametrize("shape", [(1, 37, 64), (2, 5, 3, 16)])
def test_the_bf16_norm_of_a_cpu_is_as_exact_as_bf16(shape):
    torch.manual_seed(0)
    block = tiny_lm("llama", hidden_size=shape[-1]).model.layers[0].requires_grad_(False)
    norm = block.input_layernorm
    norm.weight.copy_((1 + torch.rand(shape[-1])).bfloat16())
    # With means far from zero, a layer norm would give other values and gradients.
    x, gradient = ((torch.randn(shape) + 2).bfloat16().requires_grad_() for _ in range(2))
    with torch.autocast("cpu", torch.bfloat16):
        found = norm_forwards(block)[norm](x)
    expected = F.rms_norm(x.double(), shape[-1:], norm.weight.double(), norm.variance_epsilon)
    assert found.dtype == torch.bfloat16
    results = [(each, *torch.autograd.grad(each, x, gradient.to(each))) for each in (found, expected)]
    assert all((ours - theirs).norm() < 0.01 * theirs.norm() for ours, theirs in zip(*results, strict=True))


@pytest.mark.parametrize("kept", [[], ["*.up_proj"]])
def test_a_norm_is_rounded_early_only_if_all_that_follows_would_round_it(kept):
    model = tiny_lm("llama")
    keep_fp32(model, kept)
    forwards, x = norm_forwards(model), torch.randn(1, 3, 16)
    with torch.autocast("cpu", torch.bfloat16):
        inner, last = (
            forwards[n](x) for n in (model.model.layers[0].post_attention_layernorm, model.model.norm)
        )
    assert (inner.dtype, last.dtype) == (torch.float32 if kept else torch.bfloat16, torch.float32)
