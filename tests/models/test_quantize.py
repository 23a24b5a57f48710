import pytest
import torch
from safetensors.torch import load_file

from mpt.models.hf_export import export_pretrained
from mpt.models.quantize import quantize_layers
from mpt.tasks.trained import load_trained
from tests.support import tiny_hf
from tests.support.oracle import job

pytest.importorskip("bitsandbytes")

BATCH, STEPS, LR = 4, 6, 1e-2
SETTINGS = {"nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, "int8": {"load_in_8bit": True}}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A Llama with the small GPT's tokenizer, and weights large enough that rounding them shows."""
    from transformers import LlamaConfig, LlamaForCausalLM

    folder = tiny_hf.save_gpt(tmp_path_factory.mktemp("llama"))
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    settings = LlamaConfig(
        vocab_size=300, eos_token_id=0, initializer_range=0.2, attention_bias=True, **sizes
    )
    LlamaForCausalLM(settings).save_pretrained(folder)
    return folder


def qlora_job(base, folder, kind, **sections):
    records = tiny_hf.write_records(folder / "text.jsonl", [{"text": t} for t in tiny_hf.sentences(BATCH)])
    return job(
        {"distributed": {"workers": 1}},
        model={"hf": base, "lora": {"targets": ["all-linear"]}, "quantize": kind},
        data={"train": records},
        optimizer={"lr": LR},
        train={"steps": STEPS, "batch_size": BATCH},
        **sections,
    )


def the_batch(base):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(base, pad_token="<end>")
    batch = tokenizer(
        [text + "<end>" for text in tiny_hf.sentences(BATCH)], padding=True, return_tensors="pt"
    )
    return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def quantized_by_transformers(base, kind):
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    options = {"quantization_config": BitsAndBytesConfig(**SETTINGS[kind]), "device_map": {"": "cpu"}}
    return AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32, **options)


def reference_losses(base, kind, start):
    import peft

    settings = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(quantized_by_transformers(base, kind), settings).train()
    assert not model.load_state_dict(start, strict=False).unexpected_keys
    optimizer, losses = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], LR), []
    for _ in range(STEPS):
        optimizer.zero_grad()
        (loss := model(**the_batch(base)).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def first_adapter(pool, config, folder):
    still = config | {"optimizer": {"lr": 0}, "train": {"steps": 1, "batch_size": BATCH}}
    return pool.train(still, folder / "still").weights()


def test_nf4_trains_as_transformers_with_peft_does_through_a_resume_and_exports(pool, base, tmp_path):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    config = qlora_job(base, tmp_path, "nf4", distributed={"workers": 2})
    expected = reference_losses(base, "nf4", first_adapter(pool, config, tmp_path))
    pool.train(config, tmp_path / "run", stop_after=3)
    run = pool.train(config, tmp_path / "run", resume=True)
    assert run.series("loss") == pytest.approx(expected, abs=1e-3)
    plain, batch = AutoModelForCausalLM.from_pretrained(base), the_batch(base)
    assert abs(plain(**batch).loss.item() - expected[0]) > 0.01
    assert all("lora_" in name for name in run.weights())
    started = run.events("started")[0]
    assert started["parameters"] - started["trainable_parameters"] == plain.num_parameters()

    [remark] = export_pretrained(run.folder, run.weights(), tmp_path / "adapter", None, merge=False)
    assert "load_in_4bit=True" in remark
    export_pretrained(run.folder, run.weights(), tmp_path / "merged", None, merge=True)
    adapted = PeftModel.from_pretrained(quantized_by_transformers(base, "nf4"), tmp_path / "adapter").train()
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    quantize_layers(loaded := load_trained(run.folder).model, torch.device("cpu"))
    for model in merged, loaded:
        torch.testing.assert_close(model(**batch).logits, adapted(**batch).logits, rtol=0, atol=1e-3)
    assert {each.dtype for each in load_file(tmp_path / "merged/model.safetensors").values()} == {
        torch.float32
    }


def test_int8_trains_as_transformers_with_peft_does(pool, base, tmp_path):
    # LLM.int8() rounds the inputs too, so the last bit of one can move a loss. Both must run the same code.
    config = qlora_job(base, tmp_path, "int8")
    config["train"] |= {"fast_path": False, "micro_batch_tokens": None}
    expected = reference_losses(base, "int8", first_adapter(pool, config, tmp_path))
    assert pool.train(config, tmp_path / "run").series("loss") == pytest.approx(expected, abs=1e-3)


def test_transposed_layers_are_quantized_and_a_half_precision_trains(pool, tmp_path):
    config = qlora_job(tiny_hf.save_gpt(tmp_path / "gpt"), tmp_path, "nf4")
    in_fp32 = pool.train(config, tmp_path / "fp32").series("loss")
    in_half = pool.train(config | {"precision": {"mode": "bf16"}}, tmp_path / "bf16").series("loss")
    assert in_half == pytest.approx(in_fp32, abs=0.02) and in_half[-1] < in_half[0]


@pytest.mark.cuda
@pytest.mark.parametrize("kind", SETTINGS)
def test_a_gpu_trains_as_a_cpu_does(pool, base, tmp_path, kind):
    config = qlora_job(base, tmp_path, kind)
    on_cpu = pool.train(config, tmp_path / "cpu").series("loss")
    config["distributed"]["workers"] = ["cuda:0"]
    assert pool.train(config, tmp_path / "gpu").series("loss") == pytest.approx(on_cpu, rel=0.02)
