"""One job from configs alone: a mix, new tokens and an adapter to start from; QLoRA, DPO, and an export."""

import csv
import json
import math
import re

import pytest
import torch
from safetensors.torch import load_file

from tests.export.test_gguf import smol, tools  # noqa: F401
from tests.support.chat_templates import TEMPLATES
from tests.support.families import save_family
from tests.support.fine_tunes import UNEQUAL
from tests.support.tiny_hf import sentences, write_records

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
pytest.importorskip("bitsandbytes")

NEW, TEXTS = ["<tool>", "</tool>"], [text[:12] for text in sentences(8)]
ANSWER = "<tool>oil</tool>"
CHATS = [
    {"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": ANSWER}]}
    for text in TEXTS
]


def save_start(folder, tokenizer):
    """Save a tiny Llama with this tokenizer, and an adapter for it."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    settings = transformers.LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.2, **sizes)
    torch.manual_seed(0)
    (base := transformers.LlamaForCausalLM(settings)).bfloat16().save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear", use_rslora=True)
    peft.get_peft_model(base, lora).save_pretrained(folder / "adapter")


def write_mix(folder):
    with (folder / "alpaca.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("instruction", "output"), *((f"{text}?", ANSWER) for text in TEXTS)])
    turns = [[{"from": "human", "value": f"{text}!"}, {"from": "gpt", "value": ANSWER}] for text in TEXTS]
    (folder / "sharegpt.json").write_text(json.dumps([{"conversations": each} for each in turns]))
    write_records(folder / "chats.jsonl", CHATS)
    weights = {"chats.jsonl": 2, "alpaca.csv": 1, "sharegpt.json": 1}
    held_out = {"tools": {"instruction": "oil?", "output": ANSWER}, "prose": {"text": "the cat sat"}}
    return {
        "train": [{"path": str(folder / name), "weight": weight} for name, weight in weights.items()],
        "val": [write_records(folder / f"{n}.jsonl", [each]) | {"name": n} for n, each in held_out.items()],
    }


@pytest.mark.parametrize("out", ["merged", pytest.param("model.gguf", marks=pytest.mark.long)])
def test_a_mix_with_new_tokens_goes_through_qlora_and_dpo_to_an_export(request, train, mpt, tmp_path, out):
    if out == "merged":
        tokenizer = transformers.AutoTokenizer.from_pretrained(save_family("llama", tmp_path / "bytes"))
        tokenizer.add_special_tokens({"extra_special_tokens": ["<end>"]})
        tokenizer.chat_template = TEMPLATES["qwen2"]
    else:
        tokenizer = request.getfixturevalue("smol").tokenizer  # the converter takes only those it knows
    save_start(tmp_path, tokenizer)
    model = {"hf": str(tmp_path / "base"), "init_from": str(tmp_path / "adapter")}
    sft = train(model | {"quantize": "nf4", "new_tokens": NEW}, write_mix(tmp_path), 24, distributed=UNEQUAL)
    said = " ".join(note["message"] for note in sft.notes())
    assert re.findall(r"gives (\S+) of the samples", said) == ["50.0%", "25.0%", "25.0%"]
    assert sft.metrics["val_tools_loss"] < 0.5 < sft.metrics["val_prose_loss"]

    pairs = [{"prompt": chat["messages"][:1], "chosen": ANSWER, "rejected": "no"} for chat in CHATS]
    data = {"train": write_records(tmp_path / "pairs.jsonl", pairs)}
    dpo = train(model | {"init_from": str(sft.folder)}, data, optimizer={"lr": 1e-4})
    assert dpo.series("loss")[0] == pytest.approx(math.log(2), abs=1e-4) and dpo.series("loss")[-1] < 0.69
    origin = dpo.events("started")[0]["model_origin"]
    assert (origin["quantize"], origin["new_tokens"], origin["base_changed"]) == ("nf4", NEW, False)
    asked = write_records(tmp_path / "ask.jsonl", [{"prompt": TEXTS[0]}])["path"]
    assert mpt.rows("predict", dpo.folder, asked, "--max-new-tokens", 12)[0]["prediction"] == ANSWER

    if out == "model.gguf":
        assert "the stop are the run's" in mpt("export", dpo.folder, out, "--quantize", "q8_0")
        return
    mpt("export", dpo.folder, out, "--merge")
    saved = transformers.AutoTokenizer.from_pretrained(out)
    inputs = saved.apply_chat_template(
        CHATS[0]["messages"][:1], add_generation_prompt=True, return_tensors="pt"
    )
    tokens = transformers.AutoModelForCausalLM.from_pretrained(out).generate(**inputs, max_new_tokens=12)
    assert saved.decode(tokens[0, inputs["input_ids"].shape[1] :]) == f"{ANSWER}<end>"
    assert len(load_file(f"{out}/model.safetensors")["lm_head.weight"]) == len(tokenizer) + 2
