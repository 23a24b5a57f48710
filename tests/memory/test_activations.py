import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import profile

from mpt.config import PrecisionConfig
from mpt.memory.activations import PassTracer
from mpt.models.cnn import CNN
from mpt.models.mlp import MLP
from mpt.precision.modules import checkpoint_modules


def llama(**options):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 4, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=200, **sizes, **options))


def lora_llama():
    import peft

    return peft.get_peft_model(llama(), peft.LoraConfig(target_modules="all-linear"))


def padded_tokens(count):
    tokens, mask = torch.randint(200, (count, 96)), torch.ones(count, 96, dtype=torch.int64)
    mask[0, 80:] = 0
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}


def pairs(*shape):
    return lambda count: (torch.randn(count, *shape), torch.randint(10, (count,)))


def loss_of(model, batch, samples=None):
    if isinstance(batch, dict):
        return model(**batch, use_cache=False).loss
    return F.cross_entropy(model(batch[0]), batch[1])


def tracer(model, batches, loss=loss_of, on_gpu=False):
    return PassTracer(
        model,
        lambda copied: functools.partial(loss, copied),
        batches,
        PrecisionConfig(),
        on_gpu=on_gpu,
        ceiling=2**40,
    )


def allocator_peak(model, batch):
    """Of a real pass whose gradients are freed as they arrive, by torch's own profiler."""
    for parameter in filter(lambda each: each.requires_grad, model.parameters()):
        parameter.register_post_accumulate_grad_hook(lambda each: setattr(each, "grad", None))
    with profile(profile_memory=True) as profiler:
        loss_of(model, copy.deepcopy(batch)).backward()
    events = [each for each in profiler.profiler.kineto_results.events() if each.name() == "[memory]"]
    changes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())


@pytest.mark.parametrize(
    ("build", "batch_of", "samples", "checkpointing"),
    [
        (lambda: MLP(inputs=64, outputs=10, width=256, depth=4), pairs(64), 512, False),
        (lambda: CNN(shape=(3, 32, 32), outputs=10), pairs(3, 32, 32), 32, False),
        (llama, padded_tokens, 8, False),
        (llama, padded_tokens, 8, True),
        (lora_llama, padded_tokens, 8, False),
    ],
)
def test_a_traced_pass_takes_what_a_real_one_does(build, batch_of, samples, checkpointing):
    model, batch = build(), batch_of(samples)
    before = copy.deepcopy(model.state_dict())
    traced = tracer(model, {samples: batch})
    estimate = traced.pass_bytes("fp32", checkpointing).at(samples)
    assert traced.failure is None
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())
    if checkpointing:
        checkpoint_modules(model, True)
    assert estimate == pytest.approx(allocator_peak(model, batch), rel=0.15)


def test_half_precision_and_checkpointing_each_save_memory():
    traced = tracer(llama(), {8: padded_tokens(8)}, on_gpu=True)
    plain, half, cast, recomputed = (
        traced.pass_bytes(*variant).at(8)
        for variant in (("fp32", False), ("autocast", False), ("cast", False), ("fp32", True))
    )
    assert cast < half < 0.8 * plain and recomputed < 0.5 * plain


def test_attention_with_dropout_keeps_its_scores_on_a_cpu_alone():
    batches, model = {8: padded_tokens(8)}, llama(attention_dropout=0.1)
    on_cpu, on_gpu = (tracer(model, batches, on_gpu=each).pass_bytes("fp32", False).at(8) for each in (0, 1))
    assert on_gpu == tracer(llama(), batches).pass_bytes("fp32", False).at(8)
    assert on_cpu > on_gpu + 4 * 8 * 4 * 96 * 96 * 4  # layers × samples × heads × scores × bytes


def test_a_step_may_branch_on_its_batch_and_read_its_loss():
    def step(model, batch, samples):
        output = model(batch[0])[batch[1] < 5]
        loss = output[output.sum(1) > 0].square().mean()
        assert not loss.isnan() and loss.item() >= 0
        return loss

    traced = tracer(nn.Linear(8, 1000), {100: (torch.randn(100, 8), torch.arange(100) % 10)}, step)
    assert traced.pass_bytes("fp32", False).at(100) > 4 * 100 * 1000
    assert traced.failure is None


def test_a_pass_that_needs_real_values_is_reported_and_not_raised():
    traced = tracer(nn.Linear(8, 2), {4: pairs(8)(4)}, lambda model, batch, _: model(batch[0]).unique().sum())
    assert traced.pass_bytes("fp32", False).at(4) == 0
    assert "unique" in traced.failure
