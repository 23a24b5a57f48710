"""What a GPU worker does around its steps, on the pretend GPU: NCCL, loading, kernels and copies."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mpt.devices.attention import avoid_math_attention
from mpt.devices.errors import DeviceRuntimeError
from mpt.devices.local import device_for
from mpt.errors import InputError
from mpt.precision.emulation import EagerMode
from tests.support import gpu_toys, pretend_cuda, tiny_hf, toys
from tests.support.oracle import assert_weights, job, plain_loop, seeded
from tests.support.pool import Finished
from tests.support.pretend_cuda import Copy, PretendGpu, sum_over_nccl_alone, train_and_log

ONE, TWO = ["cuda:0"], ["cuda:0", "cuda:1"]
CUDA = torch.device("cuda:0")
P2P = "NCCL_P2P_DISABLE"


def gpu_toy(name, **args):
    return {"target": f"tests.support.gpu_toys:{name}", "args": args}


@pytest.fixture
def train(pool, tmp_path_factory):
    """The run has `log`, which is what rank 0's pretend GPU saw."""
    environment = {"MPT_CACHE_DIR": str(tmp_path_factory.mktemp("cache"))}

    def run(devices, hardware=None, config=None, **sections):
        config = job({"distributed": {"workers": devices}}, **sections) | (config or {})
        given = pool.job(config, tmp_path_factory.mktemp("run"))
        outcome, log = pool.call(len(devices), train_and_log, given, hardware or {}, environment)[0]
        finished = Finished(given.run_dir, outcome)
        finished.log, finished.started = log, finished.events("started")[0]
        return finished

    return run


def trained(model):
    plain_loop(model, toys.points())
    return model


def copies(log, to):
    return [each for each in log if isinstance(each, Copy) and each.to == to]


def test_nccl_is_tried_once_and_starts_before_the_model_reaches_the_card(train):
    first, second = train(TWO), train(TWO)
    assert (first.log.count("probe"), second.log.count("probe")) == (1, 0)
    assert first.log.index("nccl") < first.log.index(copies(first.log, "cuda")[0])
    assert (first.started["link"], first.notes("backend")) == ("nccl", [])


@pytest.mark.parametrize(
    ("needs", "link", "said"),
    [([P2P], "nccl", f"{P2P}=1"), (["NEVER_SET"], "gloo", "sync through gloo")],
    ids=["peer-to-peer", "always"],
)
def test_auto_finds_a_way_round_an_nccl_that_hangs(train, needs, link, said):
    run = train(TWO, {"nccl_needs": needs})
    [note] = run.notes("backend")
    assert run.started["link"] == link
    assert said in note["message"] and "no answer in 30 s" in note["message"]
    assert_weights(run.weights(), trained(seeded(toys.mlp)))


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_a_named_backend_is_taken_untried(train, backend):
    run = train(TWO, distributed={"backend": backend})
    assert (run.started["link"], "probe" in run.log) == (backend, False)


@pytest.mark.parametrize("pretend", [True, pytest.param(False, marks=pytest.mark.cuda)])
def test_the_bucketed_sum_runs_over_nccl_with_one_card(own_pool, pretend):
    assert own_pool.call(1, sum_over_nccl_alone, pretend) == [([0, 1, 2, 3], 14)]


def test_processes_that_take_run_after_run_meet_in_a_new_nccl_group_each_time(own_pool):
    first = own_pool.call(3, pretend_cuda.name_of_a_closed_nccl_group)
    own_pool.call(1, pretend_cuda.use_lone_group)
    second = own_pool.call(3, pretend_cuda.name_of_a_closed_nccl_group)
    assert len(set(first)) == len(set(second)) == 1
    assert first != second


def test_nccl_is_refused_for_workers_that_it_cannot_join(train):
    with pytest.raises(InputError, match=r"distributed\.backend: NCCL refuses two workers on one card"):
        train(ONE * 2, distributed={"backend": "nccl"})


@pytest.mark.parametrize(
    ("stored", "hardware", "chosen"),
    [
        ("bfloat16", {}, "bf16"),
        ("bfloat16", {"capability": (7, 5), "memory": gpu_toys.ROOM_IN_HALF}, "fp16"),
        ("float32", {"memory": gpu_toys.ROOM_IN_HALF}, None),
    ],
    ids=["as-stored", "an-old-small-card", "fp32-does-not-fit"],
)
def test_auto_never_puts_a_frozen_base_on_the_card_in_fp32(train, stored, hardware, chosen):
    run = train(
        ONE,
        hardware,
        model=gpu_toy("frozen_base", dtype=stored),
        precision={"mode": "auto"},
        train={"steps": 2},
    )
    assert run.started["workers"][0]["precision"] in ([chosen] if chosen else ["bf16", "fp16"])
    base = {each.dtype for each in copies(run.log, "cuda") if each.elements == gpu_toys.WIDTH**2}
    assert base and torch.float32 not in base
    # Trying a precision has rounded nothing for good.
    expected = seeded(gpu_toys.frozen_base, dtype=stored)[1].weight
    assert torch.equal(run.weights()["1.weight"], expected.float())


def test_fp32_by_name_is_refused_where_only_a_half_precision_fits(train):
    with pytest.raises(InputError, match="mode=bf16"):
        train(ONE, {"memory": gpu_toys.ROOM_IN_HALF}, model=gpu_toy("frozen_base", dtype="bfloat16"))


def test_a_pretrained_model_goes_to_the_card_in_its_files_type_and_trains_as_on_a_cpu(train, tmp_path):
    from transformers import AutoModelForCausalLM

    folder = tiny_hf.save_gpt(tmp_path / "model")
    AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(folder)
    records = tiny_hf.write_records(tmp_path / "text.jsonl", [{"text": t} for t in tiny_hf.sentences(24)])
    config = {"model": {"hf": folder}, "data": {"train": records, "max_length": 16}}
    on_gpu, on_cpu = (train(devices, config=config, train={"steps": 2}) for devices in (ONE, ["cpu"]))
    assert copies(on_gpu.log, "cuda")[0].dtype == torch.bfloat16
    assert_weights(on_gpu.weights(), on_cpu.weights())


def test_the_dry_run_brings_no_weight_or_whole_gradient_to_the_host(train):
    run = train(ONE, model=gpu_toy("wide"), precision={"mode": "auto"}, train={"steps": 1})
    before_training = run.log[: run.log.index("sync")]
    assert max(each.elements for each in copies(before_training, "cpu")) < gpu_toys.WIDTH**2 / 10


def test_the_next_batch_is_copied_before_the_step_waits_for_the_device(train):
    log = train(ONE, train={"steps": 3}).log
    inputs = Copy("cuda", torch.float32, 12 * 8, on_side_stream=True)
    order = [each for each in log if each in (inputs, "sync")]
    assert order == [inputs, inputs, "sync", inputs, "sync", "sync"]


def test_steps_leave_cudnns_rnn_dropout_state_alone_and_the_run_says_so(train):
    run = train(ONE, model=gpu_toy("Recurrent"), train={"steps": 2})
    assert "RNN dropout state reset" not in run.log[run.log.index("sync") :]
    assert "resume" in run.notes("rnn-dropout")[0]["message"]


def test_both_rounds_of_a_batch_loss_start_cudnns_rnn_dropout_afresh(train):
    sections = {"model": gpu_toy("Recurrent"), "batch_loss": "tests.support.contrastive:hardest"}
    log = train(ONE, train={"steps": 2, "micro_batch_size": 4}, **sections).log
    assert log[log.index("sync") :].count("RNN dropout state reset") == 2 * 3


def test_cudnn_finding_no_engine_leads_to_smaller_passes(train):
    run = train(ONE, model=gpu_toy("NoEngine", room=3))
    assert run.started["workers"][0]["micro_batch_size"] == 3
    assert_weights(run.weights(), trained(seeded(gpu_toys.NoEngine, room=50)))
    with pytest.raises(DeviceRuntimeError, match="no kernel for this precision"):
        train(ONE, model=gpu_toy("NoEngine", room=0))


@pytest.mark.parametrize(("wsl", "fraction"), [(False, 1), (True, (12 - 0.75) / 16)])
def test_under_wsl2_torch_is_held_to_what_is_free_on_the_card(wsl, fraction):
    with PretendGpu(wsl=wsl).installed() as gpu:
        device_for(CUDA).activate(tf32=False)
    assert gpu.memory_fraction == fraction


@pytest.mark.parametrize(("capability", "said"), [((8, 6), True), ((7, 5), False)])
def test_the_run_says_what_tf32_would_gain(train, capability, said):
    run = train(ONE, {"capability": capability}, model=gpu_toy("SlowWithoutTf32"), train={"steps": 1})
    assert [note["fix"] for note in run.notes("tf32-off")] == ["precision.tf32=true"] * said


class KeyHeads(EagerMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "scaled_dot_product" in func.__name__:
            self.seen = args[1].shape[1]
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("capability", "dtype", "heads"),
    [((8, 0), torch.bfloat16, 2), ((8, 0), torch.float32, 6), ((7, 5), torch.float16, 6)],
)
def test_transformers_grouped_heads_are_repeated_where_the_flash_kernel_cannot_run(capability, dtype, heads):
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    layer = nn.Module()
    layer.num_key_value_groups = 3
    inputs = [torch.randn(1, count, 5, 8, dtype=dtype) for count in (6, 2, 2)]
    expected, _ = sdpa_attention_forward(layer, *inputs, None)
    with PretendGpu(capability).installed(), KeyHeads() as kernel:
        device_for(CUDA).activate(tf32=False)
        found = sdpa_attention_forward(layer, *(each.to(CUDA) for each in inputs), None)[0].cpu()
    assert kernel.seen == heads
    torch.testing.assert_close(found, expected)


def causal_attention(heads: torch.Tensor) -> torch.Tensor:
    return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)


@pytest.fixture
def wrapped_attention(monkeypatch):
    """Wraps torch's attention, and gives heads with their result from before that."""
    heads = torch.randn(1, 2, 5, 8)
    expected = causal_attention(heads)
    monkeypatch.setattr(F, "scaled_dot_product_attention", F.scaled_dot_product_attention)
    avoid_math_attention(has_flash=True)
    return heads, expected


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no torch.jit.script")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_the_wrapped_attention_can_be_scripted(wrapped_attention):
    heads, expected = wrapped_attention
    torch.testing.assert_close(torch.jit.script(causal_attention)(heads), expected)


def test_the_wrapped_attention_takes_torchs_causal_bias(wrapped_attention):
    from torch.nn.attention.bias import causal_lower_right

    heads, expected = wrapped_attention
    last = F.scaled_dot_product_attention(heads[:, :, 3:], heads, heads, attn_mask=causal_lower_right(2, 5))
    torch.testing.assert_close(last, expected[:, :, 3:])


@pytest.mark.cuda
def test_seeding_with_rnn_dropout_repeats_cudnns_masks():
    device_for(CUDA).activate(tf32=False)
    rnn, inputs = nn.LSTM(8, 8, num_layers=2, dropout=0.5).to(CUDA), torch.ones(4, 4, 8, device=CUDA)
    with torch.no_grad():
        device_for(CUDA).seed(1, rnn_dropout=True)
        first = rnn(inputs)[0]
    device_for(CUDA).seed(1, rnn_dropout=True)
    torch.testing.assert_close(rnn(inputs)[0], first)


@pytest.mark.cuda
def test_grouped_attention_in_fp32_takes_less_memory_than_its_scores():
    device_for(CUDA).activate(tf32=False)
    query, key = (torch.randn(1, count, 4096, 64, device=CUDA, requires_grad=True) for count in (8, 2))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    F.scaled_dot_product_attention(query, key, key, is_causal=True, enable_gqa=True).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 8 * 4096**2 * 4 / 2


@pytest.mark.cuda
def test_seeding_repeats_draws_on_a_real_card():
    device_for(CUDA).activate(tf32=False)
    draws = [device_for(CUDA).seed(seed) or torch.rand(4, device=CUDA).tolist() for seed in (1, 2, 1)]
    assert draws[0] == draws[2] != draws[1]


def test_torchs_own_operators_are_kept_off_triton(monkeypatch):
    triton = SimpleNamespace(available=True, enabled=True)
    monkeypatch.setattr(torch.backends, "python_native", SimpleNamespace(triton=triton), raising=False)
    with PretendGpu().installed():
        device_for(CUDA).activate(tf32=False)
    assert not triton.enabled
