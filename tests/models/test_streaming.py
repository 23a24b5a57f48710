"""Blocks that visit the device give the results of blocks that live there."""

import pytest
import torch
from safetensors.torch import load_file

from mpt.models.streaming import blocks_of, stream_frozen
from mpt.precision.mode import Precision
from mpt.precision.modules import checkpoint_modules
from mpt.precision.placement import FrozenWeights
from tests.engine.test_pipeline import LORA, QUANTIZABLE, chain_job, plainly_trained
from tests.support.oracle import assert_weights
from tests.support.pool import Finished
from tests.support.pretend_cuda import Copy, train_and_log
from tests.support.staged import lm_job, streaming
from tests.support.tiny_lms import chat_batch, gradients_of, own_loss, tiny_lm, with_lora

CPU = torch.device("cpu")


@pytest.mark.parametrize("recomputes", [False, True])
def test_a_streamed_model_has_the_same_gradients_and_holds_one_block_at_a_time(recomputes):
    models = resident, streamed = [with_lora(tiny_lm("llama", num_hidden_layers=4)) for _ in range(2)]
    for model in models if recomputes else ():
        checkpoint_modules(model, True)
    FrozenWeights(resident, CPU, ()).settle("bf16")
    stream_frozen(streamed, blocks_of(streamed)[1:], CPU, "bf16", (), False)
    copies, held = [], []

    def note(layer, inputs):
        copies.append(layer.weight.untyped_storage())
        held.append(len({storage.data_ptr() for storage in copies if storage.nbytes()}))

    for block in blocks_of(streamed)[1:]:
        block.mlp.up_proj.base_layer.register_forward_pre_hook(note)
    with Precision("bf16", CPU).forward():
        losses = [own_loss(model, chat_batch()) for model in models]
    found = [gradients_of(model, loss) for model, loss in zip(models, losses, strict=True)]
    torch.testing.assert_close(*found, rtol=0, atol=0)
    assert set(held) == {1}
    assert blocks_of(streamed)[1].mlp.up_proj.weight.dtype == torch.float32


def test_unequal_workers_that_stream_give_a_plain_loops_result_and_resume(pool, tmp_path):
    config = chain_job(workers=[{"device": "cpu"}, {"device": "cpu", "slowdown": 2}], args={"frozen": True})
    pool.train(config, tmp_path / "run", plan=streaming(3, 1, 3), stop_after=2)
    run = pool.train(config, tmp_path / "run", plan=streaming(3, 2, 0), resume=True)
    for file, model in zip(("model", "ema"), plainly_trained(frozen=True), strict=True):
        assert_weights(load_file(run.folder / f"{file}.safetensors"), model)


@pytest.mark.parametrize("quantize", [None, "nf4", "int8"])
def test_a_capped_cpu_worker_streams_from_files(pool, tmp_path, quantize):
    config = lm_job(tmp_path, "llama", {"lora": LORA, "quantize": quantize}, settings=QUANTIZABLE)
    config["distributed"] = {"workers": [{"device": "cpu", "memory": "64GiB"}]}
    resident = pool.train(config, tmp_path / "resident")
    config["distributed"]["workers"][0]["streamed_blocks"], config["distributed"]["offload"] = 2, "frozen"
    run = pool.train(config, tmp_path / "run")
    assert run.events("started")[0]["workers"][0]["streamed_blocks"] == 2
    assert_weights(run.weights(), resident.weights())
    assert run.metrics == pytest.approx(resident.metrics)


def test_a_gpu_uploads_blocks_beside_its_work_and_sends_none_back(pool, tmp_path):
    config = lm_job(tmp_path, "llama", {"lora": LORA}, settings={"intermediate_size": 101})
    resident = pool.train(config, tmp_path / "resident")
    given = pool.job(
        config | {"distributed": {"workers": ["cuda:0"]}}, tmp_path / "run", plan=streaming(3, 3)
    )
    outcome, log = pool.call(1, train_and_log, given, {}, {})[0]
    assert_weights(Finished(given.run_dir, outcome).weights(), resident.weights())
    moved = [each for each in log if isinstance(each, Copy) and each.elements == 16 * 101]
    assert moved and {(each.to, each.on_side_stream) for each in moved} == {("cuda", True)}
