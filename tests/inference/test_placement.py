"""Where a model's blocks go for inference, and that it then computes what it did in training."""

import subprocess
import sys

import pytest
import torch
import yaml

from mpt.inference.loading import load_model
from mpt.inference.placement import Needs, Placement, Room, place_model, plan_placement
from mpt.inference.request import ModelRequest
from mpt.memory.planner.inputs import ModelSize, Weights
from mpt.precision.mode import Precision
from tests.inference.conftest import ONE_WORKER
from tests.support import tiny_hf
from tests.support.chat_templates import save_llama
from tests.support.pretend_cuda import PretendGpu
from tests.support.tiny_lms import chat_batch, tiny_lm

pytest.importorskip("transformers")

BLOCK, NONE = Weights(fixed_bytes=100), Weights()
TEN_BLOCKS = ModelSize(
    whole=NONE, blocks=(BLOCK,) * 10, outside_blocks=BLOCK, before=NONE, after=NONE, tensors=()
)


def card(index, free_bytes=0, precision="fp32"):
    return Room(Precision(precision, f"cuda:{index}"), free_bytes)


@pytest.mark.parametrize(
    ("sizes", "main", "others", "streamed"),
    [
        ([500, 1300], 1, [], 0),
        ([1000, 900, 800], 0, [range(8, 10)], 0),
        ([700, 400, 300], 0, [range(5, 7), range(7, 10)], 0),
        ([700, 250], 0, [range(8, 10)], 5),
        ([700, 50], 0, [], 7),
    ],
)
def test_blocks_go_to_as_few_cards_as_hold_them_and_the_rest_is_streamed(sizes, main, others, streamed):
    with PretendGpu().installed():
        found = plan_placement(Needs(TEN_BLOCKS), [card(*each) for each in enumerate(sizes)])
    assert found.fits and found.main.precision.device.index == main
    assert ([run for _, run in found.others], found.streamed) == (others, streamed)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma2", "mixtral"])
def test_a_divided_and_streamed_model_writes_what_the_whole_one_does(architecture):
    model = tiny_lm(architecture, num_hidden_layers=4).eval()
    prompt, options = chat_batch()["input_ids"][:2, :8], {"output_logits": True, "pad_token_id": 0}
    options |= {"max_new_tokens": 3, "return_dict_in_generate": True}
    expected = model.generate(prompt, **options)
    with PretendGpu(second={"capability": (7, 5)}).installed() as gpu:
        place_model(model, Placement(card(0), 2, 1, ((card(1), range(2, 4)),)), [])
        found = model.generate(prompt.to("cuda:0"), **options)
        logits = torch.stack(found.logits).cpu()
        assert gpu.second.allocated and found.past_key_values.layers[3].keys.device.index == 1
    torch.testing.assert_close(logits, torch.stack(expected.logits))


def test_a_config_is_scored_as_training_starts_from_it_and_its_run_stays_quantized(mpt, pool, tmp_path):
    pytest.importorskip("bitsandbytes")
    texts = tiny_hf.write_records(tmp_path / "a.jsonl", [{"text": text} for text in tiny_hf.sentences(4)])
    config = {
        "model": {"hf": save_llama(tmp_path / "base", initializer_range=0.3), "lora": {}, "quantize": "nf4"},
        "data": {"train": texts, "val": texts},
        "optimizer": {"lr": 0.03},
        "train": {"steps": 2, "batch_size": 4},
        "precision": {"mode": "bf16"},
        "distributed": ONE_WORKER,
    }
    run = pool.train(config, tmp_path / "run")
    config["model"]["init_from"] = str(run.folder)
    (tmp_path / "next.yaml").write_text(yaml.safe_dump(config))
    for given in (run.folder, tmp_path / "next.yaml"):
        assert mpt.rows("eval", given, "--json") == [pytest.approx(run.metrics | {"samples": 4}, rel=1e-5)]

    request = ModelRequest.of_run(run.folder, [], None)
    model = load_model(request, request.workers()).trained.model
    frozen = {weight.dtype for weight in model.parameters() if weight.ndim > 1 and not weight.requires_grad}
    assert frozen == {torch.uint8, torch.bfloat16}


def chat_and_peak(run, *overrides):
    """The answer of `mpt chat` in a process of its own, and the kernel's count of its peak."""
    script = (
        "import atexit, pathlib, sys; from mpt_cli.main import app\n"
        "atexit.register(lambda: print(pathlib.Path('/proc/self/status').read_text(), file=sys.stderr))\n"
        "app()"
    )
    command = [sys.executable, "-c", script, "chat", run, "--max-new-tokens", "3", *overrides]
    done = subprocess.run(command, input="the cat", capture_output=True, text=True, check=True)
    return done.stdout, 1024 * int(done.stderr.split("VmHWM:")[1].split()[0])


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="a CPU worker's cap holds on Linux only")
def test_a_capped_cpu_worker_streams_a_full_fine_tune_within_its_cap(train, tmp_path):
    base = tiny_hf.save_gpt(tmp_path / "base")  # for its tokenizer
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 20, "vocab_size": 512}
    tiny_lm("llama", **sizes).save_pretrained(base)
    texts = tiny_hf.write_records(tmp_path / "a.jsonl", [{"text": text} for text in tiny_hf.sentences(4)])
    run = train(
        {"hf": base}, {"train": texts, "max_length": 32}, steps=1, optimizer={"name": "sgd", "lr": 1e-3}
    )
    expected, whole = chat_and_peak(run.folder)
    cap = whole - 120 * 2**20
    found, peak = chat_and_peak(run.folder, f"distributed.workers=[{{device: cpu, memory: {cap}}}]")
    assert found == expected and peak <= cap
