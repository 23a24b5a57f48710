"""Whatever a run trained, its export gives the run's validation loss and `mpt predict`'s answers."""

import random
import shutil
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

from tests.inference.conftest import ONE_WORKER, mpt  # noqa: F401
from tests.support.families import EOS, model_class, save_family
from tests.support.tiny_hf import sentences, write_records

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
pytest.importorskip("bitsandbytes")

TEXTS = [text[:24] for text in sentences(4, seed=3)]
CLASSES, NEW_TOKENS = ("ant", "bee", "cow", "ant"), 4
RECORDS = {
    "causal-lm": [{"prompt": text, "completion": text[::-1]} for text in TEXTS],
    "seq2seq": [{"prompt": text, "completion": text[:3]} for text in TEXTS],
    "classification": [{"text": text, "label": name} for text, name in zip(TEXTS, CLASSES, strict=True)],
    "dpo": [{"prompt": text, "chosen": text[::-1], "rejected": "no"} for text in TEXTS],
    "embedding": [{"anchor": text, "positive": text[::-1]} for text in TEXTS],
}
SEVEN = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


class Case(NamedTuple):
    task: str
    family: str
    lora: dict | None = None
    quantize: str | None = None
    init_from: bool = False  # an earlier run, whose settings the second run's config does not repeat
    resume: bool = False  # without the base's folder


def drawn(seed):
    draw = random.Random(seed)
    task = draw.choice(["causal-lm", "causal-lm", "classification", "dpo", "seq2seq", "embedding"])
    families = {"seq2seq": ["bart"], "embedding": ["bert"], "classification": ["bert", "gpt2", "llama"]}
    family = draw.choice(families.get(task, ["llama", "gpt2", "gemma3", "mistral3", "qwen3.5", "qwen3-moe"]))
    lora = draw.choice([None, {"rank": 2, "alpha": 6}, {"targets": ["all-linear"]}])
    quantize = draw.choice([None, "nf4"]) if lora else None
    return Case(task, family, lora, quantize, draw.random() < 0.5, draw.random() < 0.5)


CHEAP = [
    Case("causal-lm", "qwen3.5", {"rank": 2, "alpha": 6}, resume=True),
    Case("causal-lm", "mistral3", resume=True),
    Case("causal-lm", "qwen3-moe", {"targets": SEVEN}, init_from=True),
    Case("dpo", "llama", {"rank": 2, "alpha": 32}, "nf4", init_from=True, resume=True),
    Case("classification", "llama", resume=True),
    Case("classification", "gpt2", {"rank": 2}, init_from=True),
    Case("seq2seq", "bart", resume=True),
]
MORE = [
    Case("causal-lm", "gpt-oss", {"targets": SEVEN}, resume=True),
    Case("causal-lm", "qwen2-moe", {"targets": ["*.shared_expert.down_proj"]}, resume=True),
    Case("causal-lm", "gemma3", {"targets": ["q_proj"]}, resume=True),
    Case("embedding", "bert", {"rank": 2}, resume=True),
    *map(drawn, range(16)),
]


def named(case):
    return "-".join([*case[:2], *(key for key in Case._fields[2:] if getattr(case, key))])


def job(folder, task, model):
    file = write_records(folder / f"{task}.jsonl", RECORDS[task])
    return {
        "model": model,
        "data": {"train": file, "val": file, "shuffle": False},
        "optimizer": {"lr": 3e-3},
        "train": {"steps": 3, "batch_size": 4, "eval_every": None, "eval_at_start": True, "fast_path": False},
        "precision": {"mode": "fp32"},
        "log": {"answers": 0},
        "distributed": ONE_WORKER,
    }


def load(case, out, base, adapter):
    """With transformers, on the base's own class, and peft."""
    kind, args = model_class(case.family), {}
    if case.task == "classification":
        kind = transformers.AutoModelForSequenceClassification
        args = {"id2label": dict(enumerate(CLASSES[:3]))}
        args["pad_token_id"] = transformers.AutoTokenizer.from_pretrained(out).pad_token_id
    if case.task == "embedding":
        kind = transformers.AutoModel
    if not adapter:
        return kind.from_pretrained(out).eval()
    if case.quantize:
        args |= {"quantization_config": transformers.BitsAndBytesConfig(**NF4), "device_map": "cpu"}
    model = kind.from_pretrained(base, **args)
    if model.can_generate():
        model.generation_config = transformers.GenerationConfig.from_pretrained(out)
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):  # that kernel computes in bf16
            module.support_avx512bf16_for_cpu = False
    return peft.PeftModel.from_pretrained(model, out).eval()


def answer_losses(model, tokenizer, field, task):
    """The loss of each token of each record's answer."""
    losses = []
    for record in RECORDS[task]:
        prompt, answer = (tokenizer(record[name])["input_ids"] for name in ("prompt", field))
        tokens = torch.tensor([[*prompt, *answer, EOS]])
        logits = model(input_ids=tokens).logits[0, len(prompt) - 1 : -1]
        losses.append(F.cross_entropy(logits, tokens[0, len(prompt) :], reduction="none"))
    return losses


def margins(model, tokenizer):
    good, bad = (answer_losses(model, tokenizer, field, "dpo") for field in ("chosen", "rejected"))
    return torch.stack([worse.sum() - better.sum() for better, worse in zip(good, bad, strict=True)])


def loss_and_answers(task, model, tokenizer, reference):
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt", return_token_type_ids=False)
    if task == "classification":
        logits = model(**batch).logits
        labels = torch.tensor([CLASSES.index(name) for name in CLASSES])
        return F.cross_entropy(logits, labels), [model.config.id2label[int(i)] for i in logits.argmax(1)]
    if task == "embedding":
        vectors = []
        for texts in (TEXTS, [text[::-1] for text in TEXTS]):
            batch = tokenizer(texts, padding=True, return_tensors="pt")
            mask = batch["attention_mask"][..., None]
            vectors.append((model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1))
        scores = 20 * F.normalize(vectors[0]) @ F.normalize(vectors[1]).T
        answers = [pytest.approx(vector, abs=1e-3) for vector in vectors[0].tolist()]
        return F.cross_entropy(scores, torch.arange(len(TEXTS))), answers
    written = model.generate(**batch, max_new_tokens=NEW_TOKENS, eos_token_id=EOS, pad_token_id=EOS)
    rows = written[:, 1 if task == "seq2seq" else batch["input_ids"].shape[1] :].tolist()
    answers = [tokenizer.decode(row[: [*row, EOS].index(EOS)], skip_special_tokens=True) for row in rows]
    if task == "seq2seq":
        labels = tokenizer([record["completion"] for record in RECORDS[task]], return_tensors="pt").input_ids
        return model(**batch, labels=labels).loss, answers
    if task == "dpo":
        return -F.logsigmoid(0.1 * (margins(model, tokenizer) - reference)).mean(), answers
    return torch.cat(answer_losses(model, tokenizer, "completion", task)).mean(), answers


@pytest.mark.parametrize(
    "case", [*CHEAP, *(pytest.param(case, marks=pytest.mark.long) for case in MORE)], ids=named
)
@torch.no_grad()
def test_each_export_is_the_model_that_was_trained(pool, tmp_path, mpt, case):  # noqa: F811
    base, start, first = save_family(case.family, tmp_path / "base"), tmp_path / "base", None
    model = {"hf": base, "lora": case.lora, "quantize": case.quantize}
    if case.init_from:
        task = "causal-lm" if case.task == "dpo" else case.task
        first = pool.train(job(tmp_path, task, model), tmp_path / "first")
        model = {"hf": base, "init_from": str(first.folder)}
        mpt("export", first.folder, start := tmp_path / "start", *["--merge"] * bool(case.lora))
    config = job(tmp_path, case.task, model)
    run = pool.train(config, tmp_path / "run", stop_after=2 if case.resume else None)
    holds_base = case.task != "dpo" or case.lora  # or the base is its reference
    if holds_base:
        shutil.move(base, tmp_path / "away")
    if case.resume:
        run = pool.train(config, run.folder, resume=True)
    initial, final = run.events("validated")[0]["metrics"]["val_loss"], run.metrics["val_loss"]
    assert abs(initial - final) > 1e-3
    if first and case.task != "dpo":
        assert initial == pytest.approx(first.metrics["val_loss"], abs=1e-5)
    assert mpt.rows("eval", run.folder, "--json")[0]["val_loss"] == pytest.approx(final, abs=1e-4)
    options = ["--max-new-tokens", NEW_TOKENS] if case.task in ("causal-lm", "dpo", "seq2seq") else []
    predicted = [
        row["prediction"] for row in mpt.rows("predict", run.folder, config["data"]["val"]["path"], *options)
    ]
    exports = (
        {tmp_path / "whole": False, tmp_path / "adapter": True} if case.lora else {tmp_path / "whole": False}
    )
    for out, adapter in exports.items():
        mpt("export", run.folder, out, *["--merge"] * bool(case.lora and not adapter))
    if holds_base:
        shutil.move(tmp_path / "away", base)
    for out, adapter in exports.items():
        tokenizer, reference = transformers.AutoTokenizer.from_pretrained(out), None
        loaded = load(case, out, base, adapter)
        if case.task == "dpo" and case.quantize and not first:
            bare = load(case, tmp_path / "adapter", base, True).unload()
            reference = margins(bare, tokenizer)
        elif case.task == "dpo":
            reference = margins(load(case, start, base, False), tokenizer)
        loss, answers = loss_and_answers(case.task, loaded, tokenizer, reference)
        assert loss.item() == pytest.approx(final, abs=5e-4), out.name
        assert answers == predicted, out.name
