"""The jobs of the README and the guides, from training to using the model, on small pretend cards.

The cards stand for a 24 GB Ampere and an 8 GB Turing. Each job is compared with the same one on a CPU.
"""

import functools
import json
import multiprocessing
import shutil
from importlib import resources

import numpy as np
import pytest
import torch
import yaml

from mpt.errors import InputError
from tests.inference.conftest import mpt  # noqa: F401
from tests.support import tiny_hf
from tests.support.chat_templates import TEMPLATES, byte_tokenizer
from tests.support.hardware import CUDA_130, RTX_4090, T4, host
from tests.support.pool import Finished
from tests.support.pretend_cuda import PretendGpu, serve_on_own_card, train_on_own_card
from tests.support.tiny_lms import tiny_lm

pytest.importorskip("peft")

MIB = 2**20
AMPERE = {"capability": (8, 6), "memory": 24 * MIB, "workspace": 2**16}
TURING = {"capability": (7, 5), "memory": 8 * MIB, "workspace": 2**16}
CARDS = {"ampere": [AMPERE], "turing": [TURING], "both": [AMPERE, TURING]}
SMALL = {"hidden_size": 32, "head_dim": 8}
WIDE = {"hidden_size": 256, "intermediate_size": 1024, "head_dim": 32, "initializer_range": 0.03}
LORA = {"lora": {"rank": 2}}
PROMPT = "the cat"


def chat_job(folder, sizes, **model):
    tokenizer = byte_tokenizer(TEMPLATES["qwen2"])
    tokenizer.save_pretrained(folder / "base")
    tiny_lm("llama", vocab_size=len(tokenizer), **sizes).bfloat16().save_pretrained(folder / "base")
    turns = [[("user", text[:6]), ("assistant", text[6:12])] for text in tiny_hf.sentences(6)]
    records = [{"messages": [{"role": role, "content": text} for role, text in each]} for each in turns]
    return {
        "model": {"hf": str(folder / "base"), **model},
        "data": {
            "train": tiny_hf.write_records(folder / "chats.jsonl", records),
            "val_fraction": 0.34,
            "max_length": 40,
        },
        "optimizer": {"lr": 2e-4},
        "train": {"steps": 2, "batch_size": 2},
        "log": {"answers": 0},
    }


def images_job(folder):
    from PIL import Image
    from transformers import ResNetConfig, ResNetForImageClassification

    draw = np.random.RandomState(0)
    for index in range(12):
        (place := folder / "photos" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(draw.randint(255, size=(20, 24, 3), dtype="u1")).save(place / f"{index}.png")
    torch.manual_seed(0)
    settings = ResNetConfig(embedding_size=8, hidden_sizes=[16, 16], depths=[1, 1])
    ResNetForImageClassification(settings).save_pretrained(folder / "base")
    processor = {"image_processor_type": "ViTImageProcessor", "size": 32}
    (folder / "base" / "preprocessor_config.json").write_text(json.dumps(processor))
    return {
        "model": {"hf": str(folder / "base")},
        "data": {"train": str(folder / "photos"), "val_fraction": 0.34},
        "optimizer": {"lr": 3e-4},
        "train": {"steps": 2, "batch_size": 8},
    }


def own_model_job(folder):
    shutil.copytree(str(resources.files("mpt_cli") / "templates" / "own-model"), folder, dirs_exist_ok=True)
    config = yaml.safe_load((folder / "train.yaml").read_text())
    config["data"]["train"]["args"]["size"] = 60
    return config | {"train": {"steps": 2, "batch_size": 16}}


JOBS = {
    "lora": lambda folder: chat_job(folder, SMALL, **LORA),
    "full": lambda folder: chat_job(folder, SMALL),
    "qlora": lambda folder: chat_job(folder, SMALL | {"intermediate_size": 64}, **LORA, quantize="nf4"),
    "images": images_job,
    "own-model": own_model_job,
}


class Rig:
    """Trains a job on a CPU and on cards, and runs commands on the latter run."""

    def __init__(self, pool, folder, monkeypatch, command):
        self._pool, self._folder, self._patch, self._command = pool, folder, monkeypatch, command

    def train(self, config, cards, **distributed):
        plain = config | {"precision": {"mode": "fp32"}, "distributed": {"workers": 1}}
        self.on_cpu = self._pool.train(plain, self._folder / "cpu")
        workers = [
            {"device": f"cuda:{index}", "precision": "bf16" if card["capability"] >= (8, 0) else "fp16"}
            for index, card in enumerate(cards)
        ]
        config = config | {
            "precision": {"scaler": {"initial_scale": 128}},
            "distributed": {"workers": workers, **distributed},
        }
        job = self._pool.job(config, self._folder / "gpu")
        self.run = Finished(job.run_dir, self._pool.call(len(cards), train_on_own_card, job, cards)[0])
        assert not self.run.notes("fast-path-fallback")
        return self.run

    def use(self, cards, command, *arguments, typed=None):
        """Return the command's standard output. `gpu` is then the first card of this process."""
        found = host(CUDA_130, *(RTX_4090 if card["capability"] >= (8, 0) else T4 for card in cards))
        with self._patch.context() as patch:
            patch.setattr("mpt.launch.placement.discover", lambda: found)
            patch.setattr("mpt.inference.pool._serve", functools.partial(serve_on_own_card, cards))
            forking = multiprocessing.get_context("forkserver")  # which has the libraries imported
            patch.setattr(multiprocessing, "get_context", lambda method: forking)
            with PretendGpu(**cards[0], second=cards[1] if cards[1:] else None).installed() as self.gpu:
                output = self._command(command, self.run.folder, *arguments, typed=typed)
        self.said = self._command.stderr
        return output

    def val_loss(self, cards, *arguments):
        return json.loads(self.use(cards, "eval", "--json", *arguments))["val_loss"]

    def chat(self, cards, *arguments):
        return self.use(cards, "chat", "--max-new-tokens", 3, *arguments, typed=PROMPT)


@pytest.fixture
def rig(pool, tmp_path, monkeypatch, mpt):  # noqa: F811
    return Rig(pool, tmp_path, monkeypatch, mpt)


@pytest.mark.parametrize(
    ("job", "cards"),
    [
        pytest.param(job, cards, marks=[] if (job, cards) == ("lora", "turing") else pytest.mark.long)
        for job in JOBS
        for cards in CARDS
    ],
)
def test_a_job_trains_and_is_used_as_on_a_cpu(rig, tmp_path, job, cards):
    if job == "qlora":
        pytest.importorskip("bitsandbytes")
    cards = CARDS[cards]
    run = rig.train(JOBS[job](tmp_path), cards)
    # BatchNorm's statistics are those of each worker's share.
    tolerance = 0.3 if job == "images" and cards[1:] else 0.03
    assert run.series("loss") == pytest.approx(rig.on_cpu.series("loss"), rel=tolerance)
    # Cards of two precisions need not get the batches that they had in the run.
    assert rig.val_loss(cards) == pytest.approx(run.metrics["val_loss"], rel=1e-2 if cards[1:] else 1e-5)
    if job == "images":
        assert len(rig.use(cards, "predict", tmp_path / "photos").splitlines()) == 12
    elif job == "own-model":
        given = tiny_hf.write_records(tmp_path / "new.jsonl", [{"input": [0.5, 0.1]}])["path"]
        assert "score" in json.loads(rig.use(cards, "predict", given))
    else:
        assert rig.chat(cards).strip() and rig.gpu.operations


def test_a_lora_that_fits_neither_card_is_divided_between_them_or_streamed(rig, tmp_path, mpt):  # noqa: F811
    cards = [AMPERE | {"memory": 18 * MIB}, TURING | {"memory": 12 * MIB}]
    config = chat_job(tmp_path, WIDE | {"num_hidden_layers": 8}, **LORA)
    assert (tmp_path / "base" / "model.safetensors").stat().st_size > cards[0]["memory"] * 3 / 4
    run = rig.train(config, cards, offload="none")
    assert run.events("started")[0]["sharding"] == "pipeline"
    assert run.series("loss") == pytest.approx(rig.on_cpu.series("loss"), rel=0.01)

    assert rig.val_loss(cards) == pytest.approx(run.metrics["val_loss"], rel=1e-3)
    assert "blocks are divided" in rig.said and "streams" not in rig.said
    assert rig.gpu.second.peak > MIB and "out of memory" not in rig.gpu.log + rig.gpu.second.log

    exact = "--precision", "fp32"
    expected = mpt(
        "chat", run.folder, "distributed.workers=[cpu]", *exact, "--max-new-tokens", 3, typed=PROMPT
    )
    assert rig.chat(cards, *exact) == expected
    assert "blocks are divided" in rig.said and "streams" in rig.said


@pytest.mark.parametrize("quantize", [None, pytest.param("nf4", marks=pytest.mark.long)])
def test_a_lora_that_was_streamed_is_streamed_within_its_cap(rig, tmp_path, quantize):
    cards = [AMPERE | {"memory": (11 if quantize else 16) * MIB}]
    sizes = WIDE | {"num_hidden_layers": 16 if quantize else 8}
    run = rig.train(chat_job(tmp_path, sizes, **LORA, quantize=quantize), cards)
    assert run.events("started")[0]["offload"] == "frozen"
    assert rig.val_loss(cards) == pytest.approx(run.metrics["val_loss"], rel=1e-5)
    assert "streams" in rig.said

    roomy = [AMPERE | {"memory": 64 * MIB}]
    expected = rig.chat(roomy)
    assert "streams" not in rig.said and rig.gpu.peak > 8 * MIB
    assert rig.chat(roomy, "distributed.workers=[{device: 'cuda:0', memory: 8MiB}]") == expected
    assert rig.gpu.peak <= 8 * MIB


@pytest.mark.long
def test_a_card_without_room_is_left_out(rig, tmp_path):
    run = rig.train(chat_job(tmp_path, WIDE | {"num_hidden_layers": 4}, **LORA), [AMPERE])
    both = "distributed.workers=['cuda:0', 'cuda:1']"
    assert rig.val_loss(CARDS["both"], both) == pytest.approx(run.metrics["val_loss"], rel=1e-5)
    assert "cuda:1 is left out" in rig.said
    rig.chat(CARDS["both"], both)
    assert rig.gpu.second.peak < 2**12
    with pytest.raises(InputError, match="does not fit on cuda:0, even with its blocks streamed"):
        rig.chat([TURING | {"memory": 2 * MIB}])


@pytest.mark.long
def test_a_full_fine_tune_that_fits_neither_card_trains_in_stages_and_is_used(rig, tmp_path):
    cards = [AMPERE | {"memory": 72 * MIB}, TURING | {"memory": 48 * MIB}]
    run = rig.train(chat_job(tmp_path, WIDE | {"num_hidden_layers": 4}), cards, offload="none")
    assert run.events("started")[0]["sharding"] == "pipeline"
    assert run.series("loss") == pytest.approx(rig.on_cpu.series("loss"), rel=0.01)
    assert rig.val_loss(cards) == pytest.approx(run.metrics["val_loss"], rel=1e-5)
    assert rig.chat(cards).strip()
