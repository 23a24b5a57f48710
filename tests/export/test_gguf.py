"""GGUF files, made by the real converter and run by the real llama.cpp. scripts/get-llama-cpp gets both."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch

from mpt.data.pretrained import Pretrained
from mpt.errors import InputError, MptError
from mpt.export import gguf
from mpt.export.llama_cpp import LlamaCpp
from tests.support.families import save_family
from tests.support.tiny_hf import write_records

transformers = pytest.importorskip("transformers")

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
END = "<jupyter_output>"  # a special token of SmolLM2's, at which neither it nor llama.cpp stops
TEMPLATE = (
    "{% for m in messages %}{{ m.role | upper + ': ' + m.content + '" + END + "' }}{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
QUESTION, ANSWER = "Hello! What can you help me with?", "Easy fix! Oil the chain."
CHECKED = "a prompt's token ids, the start of an answer and the stop are the run's"


def chats(folder):
    questions = [QUESTION, "My brakes squeal.", "Hi!", "The chain slips."]
    turns = [[{"role": "user", "content": q}, {"role": "assistant", "content": ANSWER}] for q in questions]
    return write_records(folder / "chats.jsonl", [{"messages": each} for each in turns])


@pytest.fixture(scope="module")
def tools():
    if not os.environ.get("LLAMA_CPP_DIR"):
        pytest.skip("needs llama.cpp: run `scripts/get-llama-cpp DIR`, and set LLAMA_CPP_DIR")
    return LlamaCpp.find(None, "q8_0")


@pytest.fixture(scope="module")
def smol(tools):
    try:
        return Pretrained.find(SMOL, None, False)
    except InputError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def tiny_run(smol, train, tmp_path_factory):
    """A tiny Llama with SmolLM2's tokenizer, since the converter takes only tokenizers that it knows."""
    folder = tmp_path_factory.mktemp("tiny")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(smol.tokenizer), initializer_range=0.2, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder / "base")
    smol.tokenizer.save_pretrained(folder / "base")
    model = {"hf": str(folder / "base"), "lora": {"targets": ["q_proj", "v_proj", "down_proj", "lm_head"]}}
    return train(model, {"train": chats(folder), "chat_template": TEMPLATE, "max_length": 96}, steps=30)


def answer_of_llama_cpp(tools, file):
    """As a user would get it: from the file's own template, with no stop given."""
    command = [Path(tools.server).with_name("llama-completion"), "-m", file, "--jinja", "--single-turn"]
    command += ["-p", QUESTION, "--temp", "0", "-n", "40", "-c", "256", "-t", "1", "--no-display-prompt"]
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True
    ).stdout


def assert_answers_as_mpt(tools, mpt, run, folder):
    assert CHECKED in mpt("export", run.folder, folder / "model.gguf", "--quantize", "q8_0")
    asked = write_records(folder / "ask.jsonl", [{"prompt": QUESTION}])["path"]
    (row,) = mpt.rows("predict", run.folder, asked, "--max-new-tokens", 40)
    assert row["prediction"].strip() == ANSWER
    assert answer_of_llama_cpp(tools, folder / "model.gguf").strip() == f"{ANSWER} [end of text]"


def test_a_tiny_model_answers_in_llama_cpp_as_in_mpt_and_stops(tools, tiny_run, mpt, tmp_path):
    assert_answers_as_mpt(tools, mpt, tiny_run, tmp_path)
    assert (tmp_path / "model.Modelfile").read_text().splitlines() == [
        'FROM "./model.gguf"',
        f'PARAMETER stop "{END}"',
        'PARAMETER stop "<|im_end|>"',
        "PARAMETER num_ctx 96",
    ]
    assert not list(tmp_path.glob(".*"))
    (tmp_path / "model.gguf").unlink()
    mpt.refuses("model.Modelfile exists", "export", tiny_run.folder, tmp_path / "model.gguf")
    mpt.refuses(
        "none of llama.cpp's types: .*q4_k_m", "export", tiny_run.folder, "a.gguf", "--quantize", "q4"
    )


@pytest.mark.long
@pytest.mark.parametrize("own", [False, True], ids=["stock", "own-template"])
def test_smollm2_answers_in_llama_cpp_as_in_mpt_and_stops(tools, smol, train, mpt, tmp_path, own):
    model = {"hf": SMOL, "lora": {"targets": ["q_proj", "v_proj", "down_proj", *["lm_head"] * own]}}
    data = {"train": chats(tmp_path), "chat_template": TEMPLATE if own else None}
    run = train(model, data, steps=14, optimizer={"lr": 3e-3})
    assert_answers_as_mpt(tools, mpt, run, tmp_path)
    mpt("export", run.folder, tmp_path / "adapter")
    card = (tmp_path / "adapter/README.md").read_text()
    assert f"base_model: {SMOL}" in card and "license: apache-2.0" in card


FAULTS = {
    f"the stop differs.*{END}": ("tokenizer_config.json", {"eos_token": "<|im_end|>"}),
    "the chat template differs.*Human": (
        "tokenizer_config.json",
        {"chat_template": TEMPLATE.replace("m.role | upper", "'Human'")},
    ),
    "the answer differs": ("config.json", {"rms_norm_eps": 100.0}),
}


@pytest.mark.parametrize(
    "message", [pytest.param(each, marks=[pytest.mark.long] * ("stop" not in each)) for each in FAULTS]
)
def test_a_file_that_differs_fails_the_check_and_is_not_kept(tiny_run, mpt, tmp_path, monkeypatch, message):
    suit, (name, changes) = gguf.suit_converter, FAULTS[message]

    def spoil(folder, expected):
        suit(folder, expected)
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))

    monkeypatch.setattr(gguf, "suit_converter", spoil)
    with pytest.raises(MptError, match=message):
        mpt("export", tiny_run.folder, "model.gguf", "--quantize", "q8_0")
    assert not list(tmp_path.iterdir())


def test_a_request_that_cannot_be_met_is_refused_before_any_work(train, mpt, tmp_path, monkeypatch):
    monkeypatch.delenv("LLAMA_CPP_DIR", raising=False)
    data = write_records(tmp_path / "a.jsonl", [{"text": "a cat"}] * 4)
    run = train({"hf": save_family("llama", tmp_path / "base")}, {"train": data}, steps=1).folder
    (run / "model.safetensors").write_bytes(b"")  # any work would fail on this
    mpt.refuses("git clone .*LLAMA_CPP_DIR", "export", run, "a.gguf")
    mpt.refuses("has no convert_hf_to_gguf.py", "export", run, "a.gguf", "--llama-cpp", tmp_path)
    mpt.refuses("are for GGUF", "export", run, "folder", "--quantize", "q8_0")
    (tmp_path / "convert_hf_to_gguf.py").touch()
    monkeypatch.setenv("PATH", "")
    mpt.refuses("needs llama-quantize", "export", run, "a.gguf", "--llama-cpp", ".", "--quantize", "q8_0")
    (run / "pretrained/generation_config.json").unlink()
    mpt.refuses("only for a causal language model", "export", run, "a.gguf")
