"""Training on GPUs. Each test runs on a pretend GPU, and on real ones where there are any."""

import pytest
import torch

from mpt.data.batches import pinned
from mpt.devices.local import device_for
from mpt.runs.folder import RunFolder
from tests.support import contrastive, toys
from tests.support.oracle import assert_weights, in_order, job, plain_loop, seeded, sgd, toy
from tests.support.pool import Finished
from tests.support.pretend_cuda import PretendGpu, Stream, train_on_gpu
from tests.support.sharded import plan
from tests.support.tiny_lms import tiny_lm

ADAMW = {"name": "adamw", "lr": 0.01}


@pytest.fixture(params=["pretend", pytest.param("real", marks=pytest.mark.cuda)])
def train(request, pool, tmp_path_factory):
    """Like `pool.train`, given each worker's device. The run has `waits`: rank 0's for its device."""
    pretend = request.param == "pretend"

    def run(devices, *layers, folder=None, stop_after=None, **sections):
        options = {
            key: sections.pop(key) for key in ("resume", "profile", "check", "plan") if key in sections
        }
        workers = [each if isinstance(each, dict) else {"device": each} for each in devices]
        if "cuda:1" in (each["device"] for each in workers) and not pretend and torch.cuda.device_count() < 2:
            pytest.skip("needs two GPUs")
        # Buckets so small that a toy model's syncs start during its backward pass too.
        config = job({"distributed": {"workers": workers, "bucket_cap_mb": 2**-12}}, *layers, **sections)
        given = pool.job(config, folder or tmp_path_factory.mktemp("run"), **options)
        outcome, waits = pool.call(len(workers), train_on_gpu, pretend, given, stop_after)[0]
        finished = Finished(given.run_dir, outcome)
        finished.waits = waits
        return finished

    return run


def oracle(factory=toys.mlp, data=toys.points, epochs=2, **args):
    model = seeded(factory, **args)
    plain_loop(model, data(), in_order(len(data()), epochs=epochs))
    return model


@pytest.mark.parametrize(
    ("devices", "link"),
    [
        (["cuda:0"], "none"),
        (["cuda:0", "cuda:1"], "nccl"),
        (["cuda:0"] * 2, "gloo"),
        (["cuda:0", "cpu"], "gloo"),
    ],
    ids=["one", "two", "sharing-a-card", "beside-a-cpu"],
)
def test_any_mix_of_devices_gives_the_plain_loops_weights(train, devices, link):
    run = train(devices, distributed={"policy": "balanced"}, train={"micro_batch_size": 4})
    assert run.events("started")[0]["link"] == link
    assert_weights(run.weights(), oracle())


@pytest.mark.parametrize("devices", [["cuda:0"], ["cuda:0", "cuda:1"]], ids=["one", "two"])
def test_a_step_waits_for_the_device_once(train, devices):
    everything = {
        "model": toy("mlp", norm=True),
        "optimizer": ADAMW,
        "ema": {"decay": 0.9},
        "precision": {"mode": "fp16", "scaler": {"strategy": "auto", "initial_scale": 128}},
        "data": {"drop_last": True},
        "train": {"max_grad_norm": 0.1, "clip_value": 1, "micro_batch_size": 3, "eval_every": None},
    }
    # Two workers also pause once, after the second step.
    short, long = (train(devices, everything, train={"steps": steps}).waits for steps in (3, 7))
    assert long - short == 4


@pytest.mark.parametrize("offload", ["none", "optimizer"])
def test_a_sharded_optimizer_gives_the_plain_loops_weights(train, offload):
    given = plan(toys.mlp(), "optimizer", 2, offload, keeps_gradients=False)
    run = train(["cuda:0", "cuda:1"], plan=given, ema={"decay": 0.5}, train={"micro_batch_size": 4})
    assert_weights(run.weights(), oracle())


@pytest.mark.cuda
@pytest.mark.parametrize("train", ["real"], indirect=True)
@pytest.mark.parametrize("offload", ["none", "weights"])
@pytest.mark.parametrize("devices", [["cuda:0"] * 2, ["cuda:0", "cuda:1"]], ids=["sharing-a-card", "two"])
def test_full_sharding_gives_the_plain_loops_weights(train, devices, offload):
    run = train(devices, plan=plan(toys.mlp(), "full", 2, offload), data={"val": toy("points")})
    assert_weights(run.weights(), oracle())


@pytest.mark.parametrize("devices", [["cuda:0"] * 2, ["cuda:0", "cuda:1"]], ids=["sharing-a-card", "two"])
def test_a_batch_loss_gives_the_plain_loops_weights(train, devices):
    model = seeded(contrastive.Encoder)
    optimizer = sgd(model.parameters())
    for indices in in_order():
        optimizer.zero_grad()
        contrastive.loss(model, *contrastive.embed(model, toys.points()[indices])["features"]).backward()
        optimizer.step()
    names = {"model": "Encoder", "step": "embed", "batch_loss": "loss"}
    targets = {key: {"target": f"tests.support.contrastive:{name}"} for key, name in names.items()}
    # One worker keeps its graph, and the other takes two rounds.
    workers = [{"device": devices[0]}, {"device": devices[1], "micro_batch_size": 2}]
    run = train(workers, targets, data={"val": toy("points")})
    assert_weights(run.weights(), model, 1e-4)


@pytest.mark.parametrize("offload", ["none", "optimizer"])
def test_a_llama_in_half_files_trains_and_resumes_as_on_a_cpu(train, pool, tmp_path, offload):
    from tests.fastpath.test_training import job as chat_job

    config = chat_job(tmp_path, tiny_lm("llama").bfloat16()) | {"optimizer": {"name": "sgd", "lr": 0.01}}
    expected = pool.train(job(config), tmp_path / "cpu").weights()
    config |= {"distributed": {"offload": offload}}
    train(["cuda:0"], config, folder=tmp_path / "gpu", stop_after=2)
    assert_weights(train(["cuda:0"], config, folder=tmp_path / "gpu", resume=True).weights(), expected)


def test_a_masked_batch_adds_nothing_though_its_weight_stays_on_the_device(train):
    masked = range(6, 24)
    data = {"train": toy("sentences", masked=list(masked))}
    run = train(["cuda:0", "cuda:1"], model=toy("Language"), data=data, step=toy("token_step"))
    assert_weights(run.weights(), oracle(toys.Language, lambda: toys.sentences(masked=masked)))


def test_parameters_that_get_no_gradient_do_not_hold_up_the_buckets(train):
    assert_weights(train(["cuda:0", "cuda:1"], model=toy("Branching")).weights(), oracle(toys.Branching))


def test_running_out_of_memory_shrinks_only_that_workers_passes(train):
    run = train(["cuda:0", "cuda:1"], model=toy("Cramped", room=3, after=14), train={"epochs": 4})
    assert {note["rank"] for note in run.notes("out-of-memory")} == {1}
    assert_weights(run.weights(), oracle(toys.Cramped, epochs=4, room=50))


@pytest.mark.parametrize(("norm", "overlap"), [(False, False), (True, True)], ids=["at-once", "overlapped"])
def test_el_che_averages_as_it_does_on_cpus(train, norm, overlap):
    # One window, whose counts no measured speed has moved yet.
    keys = {"anchor": 2, "local_batch": "whole", "overlap": overlap}
    layer = {
        "model": toy("mlp", norm=norm),
        "train": {"steps": 4},
        "distributed": {"policy": "el-che", "el_che": keys},
    }
    assert_weights(train(["cuda:0", "cuda:1"], layer).weights(), train(["cpu", "cpu"], layer).weights())


def test_fp16_beside_bf16_skips_its_overflows_and_learns(train):
    workers = [{"device": "cuda:0", "precision": "fp16"}, {"device": "cuda:0", "precision": "bf16"}]
    precision = {"cast_model": True, "scaler": {"initial_scale": 2**20}}
    run = train(workers, precision=precision, data={"val": toy("points")}, train={"epochs": 3})
    assert run.progress["scaler"]["overflow_steps"] > 0
    assert run.metrics["val_accuracy"] > 0.6


def test_a_bad_sample_is_skipped_and_explained(train):
    run = train(["cuda:0"], data={"train": toy("points", poisoned=[13])}, precision={"mode": "fp16"})
    assert "13" in run.notes("bad-input")[0]["message"]
    assert all(tensor.isfinite().all() for tensor in run.weights().values())


@pytest.mark.parametrize(
    "optimizer", [ADAMW, pytest.param(toy("rmsprop"), marks=pytest.mark.long)], ids=["adamw", "own"]
)
def test_a_resume_with_loader_processes_ends_where_one_run_does(train, tmp_path, optimizer):
    layer = {
        "optimizer": optimizer,
        "model": toy("mlp", dropout=0.2, norm=True),
        "data": {"loader_workers": 1},
    }
    train(["cuda:0"], layer, folder=tmp_path / "run", stop_after=3)
    resumed = train(["cuda:0"], layer, folder=tmp_path / "run", resume=True)
    assert resumed.events("started")[-1]["step"] > 0
    assert_weights(resumed.weights(), train(["cuda:0"], layer).weights())


@pytest.mark.long
def test_check_compares_the_precisions_and_auto_picks_one(train):
    data = {"train": toy("images"), "val": toy("images")}
    precision = {"mode": "auto", "gradient_checkpointing": True, "fp32_modules": ["4"]}
    run = train(["cuda:0"], model=toy("convnet"), data=data, precision=precision, check=True)
    assert [trial["precision"] for trial in run.events("compared")[0]["trials"]] == ["fp32", "bf16", "fp16"]
    assert not run.notes("precision-rejected")


@pytest.mark.cuda
@pytest.mark.parametrize("train", ["real"], indirect=True)
@pytest.mark.parametrize("mode", [True, "reduce-overhead"])
def test_a_compiled_model_gives_the_plain_loops_weights(train, mode):
    run = train(["cuda:0"], data={"val": toy("points")}, train={"compile": mode, "micro_batch_size": 4})
    assert_weights(run.weights(), oracle(), tolerance=1e-4)


@pytest.mark.cuda
@pytest.mark.parametrize("train", ["real"], indirect=True)
def test_the_profile_shows_kernels(train):
    run = train(["cuda:0"], profile=True)
    assert '"kernel"' in RunFolder(run.folder).trace(0).read_text()


def test_an_expanded_tensor_can_be_pinned():
    positions = torch.arange(3).expand(2, 3)
    with PretendGpu().installed():
        assert pinned(positions).tolist() == [[0, 1, 2]] * 2


def test_the_pretend_gpu_catches_mixed_devices_races_and_waits():
    with PretendGpu().installed() as gpu:
        there = torch.ones(2, device="cuda")
        with pytest.raises(AssertionError, match="both the CPU and the GPU"):
            there + torch.ones(2)
        with torch.cuda.stream(side := Stream()), pytest.raises(AssertionError, match="races"):
            there * 2
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            assert (there * 2).sum().item() == 4
    assert gpu.waits == 1


@pytest.mark.parametrize(
    "read",
    [
        lambda there: there[there > 0],
        lambda there: there.unique(),
        lambda there: there.nonzero(),
        lambda there: there.repeat_interleave(there),
        lambda there: there[torch.arange(2)],
        lambda there: there.copy_(torch.arange(3)),
        lambda there: torch.cuda.current_stream().synchronize(),
    ],
)
def test_the_pretend_gpu_counts_hidden_waits(read):
    with PretendGpu().installed() as gpu:
        there = torch.arange(3, device="cuda")
        there[there].sum()
        assert gpu.waits == 0
        read(there)
    assert gpu.waits == 1


def test_a_language_models_step_of_several_passes_waits_for_the_device_once(train, tmp_path):
    from tests.fastpath.test_training import job as chat_job

    config = chat_job(tmp_path, tiny_lm("llama", hidden_size=32, head_dim=8), micro_batch_tokens=64)
    config["model"]["lora"] = {"rank": 2}
    del config["data"]["val"], config["distributed"]
    config["precision"] = {"mode": "fp16", "scaler": {"initial_scale": 128}}
    short, long = (train(["cuda:0"], config, train={"steps": steps}).waits for steps in (2, 4))
    assert long - short == 2


def test_free_memory_leaves_out_what_cublas_takes_and_what_the_allocator_is_forbidden():
    with PretendGpu(memory=2**30, workspace=2**27).installed():
        device = device_for("cuda:0")
        assert device.free_memory() == 2**29 + 2**27
        device.limit_memory(2**28)
        assert device.free_memory() == 2**28
