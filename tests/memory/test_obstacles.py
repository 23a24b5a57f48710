"""What a traced pass shows of a job, and which arrangements `auto` then does without."""

import functools
import random

import pytest
import torch
import transformers
from torch import nn

from mpt.config import PrecisionConfig, parse_config
from mpt.config.sharding import MODES
from mpt.errors import InputError
from mpt.memory.activations import PassTracer
from mpt.memory.model_size import measure_size
from mpt.memory.obstacles import find_obstacles
from mpt.memory.planner.decision import decide
from mpt.memory.planner.inputs import PlannedDevice
from mpt.memory.planner.workload import workload_of

WIDTH = 256
ALL = {"optimizer", "pipeline", "frozen", "full"}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, other=None, found=None):
        hidden = self.linear(x)
        if found is not None:
            found.append(hidden.square().mean())
        return x + hidden.tanh() + (0 if other is None else other)


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.head, self.embed = nn.Linear(WIDTH, 2), nn.Linear(8, WIDTH)
        self.teacher = nn.Linear(WIDTH, 2).requires_grad_(False)
        self.blocks, self.body = nn.ModuleList(Block() for _ in range(12)), body

    def forward(self, x):
        return self.head(self.body(self, self.embed(x))).square().mean()


def chain(net, x):
    return functools.reduce(lambda value, block: block(value).relu(), net.blocks, x)


def skip_connection(net, x):
    return chain(net, x) + x


def residual_outside(net, x):
    return functools.reduce(lambda value, block: value + block(value), net.blocks, x)


def second_input(net, x):
    return functools.reduce(lambda value, block: block(value, x), net.blocks, x)


def twice(net, x):
    return chain(net, chain(net, x))


def early_exit(net, x):
    return functools.reduce(lambda value, block: value if value.sum() > 7 else block(value), net.blocks, x)


def always_runs_by_chance(net, x):
    return functools.reduce(
        lambda value, block: block(value) if random.random() < 2 else value, net.blocks, x
    )


def own_loss_terms(net, x):
    found = []
    return functools.reduce(lambda value, block: block(value, found=found), net.blocks, x) + sum(found)


def weight_penalty(net, x):
    return chain(net, x) + net.blocks[5].linear.weight.square().sum()


def teacher_in_place(net, x):
    with torch.no_grad():
        torch._foreach_lerp_(list(net.teacher.parameters()), list(net.head.parameters()), 0.5)
    return chain(net, x)


def teacher_by_assignment(net, x):
    net.teacher.bias.data = 0.5 * (net.teacher.bias.data + net.head.bias.data)
    return chain(net, x)


def clipped_weights(net, x):
    net.head.weight.data.clamp_(-1, 1)
    return chain(net, x)


def untraceable(net, x):
    return chain(net, x) + x.unique().sum()


def configured(tmp_path, **keys):
    keys = {"model": "net.py:Net", "data": {"train": "net.py:data"}, "optimizer": {"lr": 0.1}} | keys
    return parse_config(keys, tmp_path)


def planned(config, model, batch, loss=lambda model, batch: model(batch), devices=()):
    def loss_of(copied):
        return lambda batch, _: loss(copied, batch)

    tracer = PassTracer(model, loss_of, {2: batch}, PrecisionConfig(), on_gpu=False, ceiling=2**40)
    seen = tracer.watch("fp32", False)
    obstacles = find_obstacles(config, model, False, seen, tracer.failure is None)
    size = measure_size(config, model, seen)
    return workload_of(
        config,
        size,
        devices,
        batch_size=config.train.batch_size_for(),
        min_pass=1,
        lengths=None,
        obstacles=obstacles,
        traced=tracer.pass_cost,
    )


def ruled_out(workload):
    return {
        sharding.replace("none", offload)
        for sharding, offload in MODES
        if (sharding, offload) not in workload.modes
    }


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (chain, set()),
        (skip_connection, {"pipeline"}),
        (residual_outside, {"pipeline"}),
        (second_input, {"pipeline"}),
        (twice, {"pipeline"}),
        (early_exit, {"pipeline", "full"}),
        (always_runs_by_chance, {"pipeline", "full"}),
        (own_loss_terms, {"pipeline", "full"}),
        (weight_penalty, ALL - {"optimizer"}),
        (teacher_in_place, ALL - {"optimizer"}),
        (teacher_by_assignment, ALL - {"optimizer"}),
        (clipped_weights, ALL - {"frozen"}),
        (untraceable, {"pipeline", "frozen"}),
    ],
)
def test_auto_does_without_what_would_get_the_job_wrong(tmp_path, body, expected):
    assert ruled_out(planned(configured(tmp_path), Net(body), torch.randn(2, 8))) == expected


def test_the_ends_of_a_pipeline_hold_what_runs_there_whatever_its_place_in_the_model(tmp_path):
    size = planned(configured(tmp_path), Net(chain), torch.randn(2, 8)).model
    assert (size.before.trainable, size.after.trainable) == (9 * WIDTH, 2 * WIDTH + 2)


def test_a_reference_pass_without_gradients_keeps_a_chain_and_a_second_pass_with_them_does_not(tmp_path):
    def loss(model, batch, gradients):
        with torch.set_grad_enabled(gradients):
            reference = model(batch)
        return model(batch) - reference

    for gradients, expected in [(False, set()), (True, {"pipeline"})]:
        compared = functools.partial(loss, gradients=gradients)
        assert ruled_out(planned(configured(tmp_path), Net(chain), torch.randn(2, 8), compared)) == expected


def test_a_named_mode_is_refused_where_it_is_sure_to_be_wrong_and_taken_where_it_may_be_right(tmp_path):
    config, batch = configured(tmp_path, distributed={"sharding": "pipeline"}), torch.randn(2, 8)
    with pytest.raises(InputError, match=r"pipeline cannot train this job, since a pass writes to teacher\."):
        planned(config, Net(teacher_in_place), batch)
    assert planned(config, Net(early_exit), batch).modes == (("pipeline", "none"),)


def test_a_job_that_fits_only_where_it_would_go_wrong_is_told_why(tmp_path):
    config = configured(tmp_path, distributed={"offload": "none"})
    devices = [PlannedDevice(name=name, memory_bytes=10 * 2**20) for name in "ab"]
    assert decide(config, planned(config, Net(chain), torch.randn(2, 8)), devices).fits
    refused = decide(config, planned(config, Net(clipped_weights), torch.randn(2, 8)), devices)
    assert not refused.fits and "does not choose that, since a pass writes to head.weight" in refused.message


@pytest.mark.parametrize(
    ("family", "options", "expected"),
    [
        *[(name, {}, set()) for name in ("llama", "gpt2", "gemma2", "qwen3", "gpt_neox", "phi", "mixtral")],
        ("opt", {"ffn_dim": 32, "word_embed_proj_dim": 32}, set()),
        ("opt", {"ffn_dim": 32, "word_embed_proj_dim": 32, "layerdrop": 1e-9}, {"pipeline", "full"}),
        ("mixtral", {"output_router_logits": True}, {"pipeline", "full"}),
    ],
)
def test_hugging_face_decoders_are_chains(tmp_path, family, options, expected):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 4}
    settings = transformers.AutoConfig.for_model(
        family, vocab_size=50, num_hidden_layers=5, **sizes, **options
    )
    model, tokens = transformers.AutoModelForCausalLM.from_config(settings), torch.randint(50, (2, 6))
    config = configured(tmp_path, model={"hf": "some/model", "freeze": ["*norm*"]})
    workload = planned(config, model, tokens, lambda model, x: model(x, labels=x, use_cache=False).loss)
    assert ruled_out(workload) == expected, workload.obstacles
    assert workload.model.tied.trainable == 50 * 32 * settings.tie_word_embeddings
