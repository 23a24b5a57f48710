import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import profile
from torch.utils.flop_counter import FlopCounterMode

from mpt.config import PrecisionConfig
from mpt.fastpath.head import chunked_cross_entropy
from mpt.memory.activations import PassTracer
from mpt.models.cnn import CNN
from mpt.models.mlp import MLP
from mpt.precision.modules import checkpoint_modules
from mpt.worker.memory_plan import Role


def llama(layers=4, **options):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {
        "hidden_size": 64,
        "intermediate_size": 192,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
    }
    return LlamaForCausalLM(LlamaConfig(vocab_size=200, **sizes, **options))


def lora_llama(layers=4):
    import peft

    return peft.get_peft_model(llama(layers), peft.LoraConfig(target_modules="all-linear"))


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
    estimate = traced.pass_cost("fp32", checkpointing).peak.at(samples)
    assert traced.failure is None
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())
    if checkpointing:
        checkpoint_modules(model, True)
    assert estimate == pytest.approx(allocator_peak(model, batch), rel=0.15)


def test_half_precision_and_checkpointing_each_save_memory():
    traced = tracer(llama(), {8: padded_tokens(8)}, on_gpu=True)
    plain, half, cast, recomputed = (
        traced.pass_cost(*variant).peak.at(8)
        for variant in (("fp32", False), ("autocast", False), ("cast", False), ("fp32", True))
    )
    assert cast < half < 0.8 * plain and recomputed < 0.5 * plain


def test_attention_with_dropout_keeps_its_scores_on_a_cpu_alone():
    batches, model = {8: padded_tokens(8)}, llama(attention_dropout=0.1)
    on_cpu, on_gpu = (
        tracer(model, batches, on_gpu=each).pass_cost("fp32", False).peak.at(8) for each in (0, 1)
    )
    assert on_gpu == tracer(llama(), batches).pass_cost("fp32", False).peak.at(8)
    assert on_cpu > on_gpu + 4 * 8 * 4 * 96 * 96 * 4  # layers × samples × heads × scores × bytes


def test_a_step_may_branch_on_its_batch_and_read_its_loss():
    def step(model, batch, samples):
        output = model(batch[0])[batch[1] < 5]
        loss = output[output.sum(1) > 0].square().mean()
        assert not loss.isnan() and loss.item() >= 0
        return loss

    traced = tracer(nn.Linear(8, 1000), {100: (torch.randn(100, 8), torch.arange(100) % 10)}, step)
    assert traced.pass_cost("fp32", False).peak.at(100) > 4 * 100 * 1000
    assert traced.failure is None


def test_a_pass_that_needs_real_values_is_reported_and_not_raised():
    traced = tracer(nn.Linear(8, 2), {4: pairs(8)(4)}, lambda model, batch, _: model(batch[0]).unique().sum())
    assert traced.pass_cost("fp32", False) is None
    assert "unique" in traced.failure


def mixed_qwen(layers):
    """Every third block is a mixture of experts."""
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    sizes = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "moe_intermediate_size": 256,
        "num_attention_heads": 4,
    }
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "decoder_sparse_step": 3}
    settings = Qwen3MoeConfig(vocab_size=200, num_hidden_layers=layers, **sizes, **experts)
    return Qwen3MoeForCausalLM._from_config(settings)


@pytest.mark.parametrize(("build", "kinds"), [(llama, 1), (mixed_qwen, 2)])
def test_one_block_of_each_kind_is_traced_beside_the_first_and_the_last(build, kinds):
    for layers in (8, 80):
        traced = tracer(build(layers), {2: padded_tokens(2)})
        assert len(traced.pass_cost("fp32", False).parts) == layers + 2
        assert traced.traced_blocks == kinds + 2


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("build", [llama, lora_llama, mixed_qwen])
def test_replayed_blocks_cost_what_traced_ones_do(build, checkpointing, monkeypatch):
    model, batches = build(7), {8: padded_tokens(8)}
    replayed = tracer(model, batches).pass_cost("autocast", checkpointing)
    monkeypatch.setattr("mpt.memory.activations.block_kinds", lambda blocks, *_, **__: list(range(7)))
    whole = tracer(model, batches).pass_cost("autocast", checkpointing)
    assert replayed.peak.at(8) == pytest.approx(whole.peak.at(8), rel=0.01)
    for ours, theirs in zip(replayed.parts, whole.parts, strict=True):
        assert (ours.flops, ours.kept.at(8)) == pytest.approx((theirs.flops, theirs.kept.at(8)), rel=0.01)
    one_stage = replayed.stage_bytes(Role(sharding="pipeline", blocks=7), 8, in_flight=1)
    assert one_stage == pytest.approx(whole.peak.at(8), rel=0.15)


def test_the_flops_are_those_that_torch_counts():
    model, batch = MLP(inputs=64, outputs=10, width=256, depth=6), pairs(64)(16)
    with FlopCounterMode(display=False) as counter:
        loss_of(model, batch).backward()
    assert 16 * tracer(model, {16: batch}).pass_cost("fp32", False).flops(Role()) == counter.get_total_flops()


def test_a_trace_for_a_gpu_makes_as_many_logits_at_a_time_as_a_gpu_does():
    def loss(model, batch, samples):
        return chunked_cross_entropy(model[0](batch[0]), model[1].weight, None, batch[1])[0].mean()

    model, batches = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2**14)), {1024: pairs(8)(1024)}
    on_cpu, on_gpu = (tracer(model, batches, loss, each).pass_cost("fp32", False).peak for each in (0, 1))
    assert on_cpu.at(1024) < 2**24 and on_gpu.at(1024) > 4 * 1024 * 2**14
