"""Do real Hugging Face fine-tunes come out right? None of these figures is a timing.

    python benchmarks/finetune.py [match] [modes] [classifier]

match       30 steps on two unequal workers against transformers.Trainer, in full and with LoRA, and the
            export's loss against the reported one
modes       held-out perplexity before and after, in every precision and under every policy
classifier  distilbert on four categories of fortunes

It needs the hub, the `hf` and `bench` extras, and Debian's `fortunes`. It exits 1 if a check fails.
"""

import argparse
import collections
import json
import math
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
import yaml

from mpt.checkpoint.weights import load_weights
from mpt.models.hf_export import export_pretrained

GPT, BERT = "distilbert/distilgpt2", "distilbert/distilbert-base-uncased"
FORTUNES = Path("/usr/share/games/fortunes")
CATEGORIES = ("computers", "food", "law", "startrek")
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
UNEQUAL = [{"device": "cpu"}, {"device": "cpu", "slowdown": 1.5}]
LENGTH, BATCH = 24, 4
# Every precision and every policy, each once. --all-pairs runs all nine.
PAIRS = [("fp32", "el-che"), ("bf16", "ddp"), ("fp16", "balanced")]

Row = tuple[str, str, bool]  # what was checked, the figures, and whether it held


def fortunes(category: str) -> list[str]:
    texts = {" ".join(text.split()) for text in (FORTUNES / category).read_text("utf-8").split("\n%\n")}
    return random.Random(0).sample(sorted(text for text in texts if len(text) > 20), 150)


def train(folder: Path, config: dict[str, Any], records: list[Any], held_out: list[Any]) -> Path:
    folder.mkdir()
    for name, rows in (("train", records), ("val", held_out)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        config["data"][name] = {"path": f"{name}.jsonl"}
    (folder / "train.yaml").write_text(yaml.safe_dump(config))
    command = [str(Path(sys.executable).with_name("mpt")), "train", "train.yaml", "--run-dir", "run"]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return folder / "run"


def final(run: Path) -> dict[str, float]:
    return json.loads((run / "report.json").read_text())["final"]


def loss_curve(run: Path) -> list[float]:
    events = map(json.loads, (run / "events" / "workers.jsonl").read_text().splitlines())
    return [loss for event in events if event["event"] == "steps" for loss in event["loss"]]


class Language:
    """distilgpt2 on one category of fortunes, through mpt and through transformers alone."""

    def __init__(self) -> None:
        texts = fortunes("startrek")
        self.texts, self.held_out = texts[:120], texts[120:]
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(GPT)
        self.tokenizer.pad_token = self.tokenizer.eos_token
        self.loss_before = self.held_out_loss(GPT)

    def batch(self, texts: list[str]) -> dict[str, torch.Tensor]:
        closed = [text + self.tokenizer.eos_token for text in texts]
        batch = self.tokenizer(closed, padding=True, truncation=True, max_length=LENGTH, return_tensors="pt")
        return {**batch, "labels": batch.input_ids.masked_fill(batch.attention_mask == 0, -100)}

    @torch.no_grad()
    def held_out_loss(self, name: str | Path) -> float:
        return transformers.AutoModelForCausalLM.from_pretrained(name)(
            **self.batch(self.held_out)
        ).loss.item()

    def with_mpt(self, folder: Path, lora: bool, steps: int, mode: str, policy: str) -> Path:
        config = {
            "model": {"hf": GPT, "args": NO_DROPOUT, "lora": {"rank": 8, "alpha": 16} if lora else None},
            "data": {"max_length": LENGTH, "shuffle": False},
            "optimizer": {"lr": learning_rate(lora), "weight_decay": 0},
            "train": {"steps": steps, "batch_size": BATCH, "max_grad_norm": 1},
            # A run this short has no steps to spare for the scale to settle.
            "precision": {"mode": mode} | ({"scaler": {"initial_scale": 1024}} if mode == "fp16" else {}),
            "distributed": {"policy": policy, "workers": UNEQUAL},
        }
        return train(folder, config, [{"text": t} for t in self.texts], [{"text": t} for t in self.held_out])

    def with_trainer(self, folder: Path, lora: bool) -> list[float]:
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_pretrained(GPT, **NO_DROPOUT)
        # Trainer does not know GPT2LMHeadModel as causal, and would count first tokens among the targets.
        model.loss_type = "ForCausalLM"
        if lora:
            settings = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, fan_in_fan_out=True)
            model = peft.get_peft_model(model, settings)
        arguments = transformers.TrainingArguments(
            output_dir=str(folder),
            max_steps=30,
            per_device_train_batch_size=BATCH,
            learning_rate=learning_rate(lora),
            lr_scheduler_type="constant",
            train_sampling_strategy="sequential",
            logging_steps=1,
            save_strategy="no",
            remove_unused_columns=False,
            disable_tqdm=True,
            use_cpu=True,
        )
        trainer = transformers.Trainer(model, arguments, data_collator=self.batch, train_dataset=self.texts)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    def improvement(self, name: str, run: Path) -> Row:
        before, after = math.exp(self.loss_before), math.exp(final(run)["val_loss"])
        return f"{name}: perplexity", f"{before:.1f} to {after:.1f}", after < before


def learning_rate(lora: bool) -> float:
    return 2e-3 if lora else 5e-5


def match(folder: Path, language: Language) -> Iterator[Row]:
    for name, lora in (("full", False), ("LoRA", True)):
        run = language.with_mpt(folder / name, lora, 30, "fp32", "balanced")
        curves = zip(loss_curve(run), language.with_trainer(folder / "trainer", lora), strict=True)
        gap = max(abs(ours - theirs) for ours, theirs in curves)
        yield f"{name}: largest loss gap to Trainer", f"{gap:.1e}", gap < 1e-3
        export_pretrained(run, load_weights(run), folder / name / "export", torch.float32, merge=False)
        gap = abs(language.held_out_loss(folder / name / "export") - final(run)["val_loss"])
        yield f"{name}: export's loss gap to the report", f"{gap:.1e}", gap < 1e-4
        yield language.improvement(f"{name}, 30 steps, fp32, balanced", run)


def modes(folder: Path, language: Language, pairs: list[tuple[str, str]]) -> Iterator[Row]:
    for mode, policy in pairs:
        run = language.with_mpt(folder / f"{mode}-{policy}", True, 12, mode, policy)
        yield language.improvement(f"LoRA, 12 steps, {mode}, {policy}", run)


def classifier(folder: Path) -> Iterator[Row]:
    records = [{"text": text, "label": category} for category in CATEGORIES for text in fortunes(category)]
    random.Random(0).shuffle(records)
    held_out = records[:120]
    config = {
        "model": {"hf": BERT, "freeze": ["distilbert.embeddings.*"]},
        "data": {"max_length": 32},
        "optimizer": {"lr": 1e-4},
        "schedule": {"name": "linear", "warmup": 3},
        "train": {"epochs": 1, "batch_size": 16},
        "precision": {"mode": "fp32"},
        "distributed": {"workers": UNEQUAL},
    }
    accuracy = final(train(folder / "classifier", config, records[120:], held_out))["val_accuracy"]
    commonest = max(collections.Counter(record["label"] for record in held_out).values()) / len(held_out)
    yield (
        "classifier: accuracy",
        f"{accuracy:.1%} (commonest class {commonest:.1%})",
        accuracy > 2 * commonest,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["match", "modes", "classifier"])
    parser.add_argument("--all-pairs", action="store_true", help="every precision under every policy")
    options = parser.parse_args()
    pairs = [(mode, policy) for mode, _ in PAIRS for _, policy in PAIRS] if options.all_pairs else PAIRS
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    language, failed = Language(), False
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        parts = {
            "match": match(folder, language),
            "modes": modes(folder, language, pairs),
            "classifier": classifier(folder),
        }
        if unknown := set(options.parts) - set(parts):
            parser.error(f"no such part: {', '.join(unknown)}")
        for part in options.parts:
            for check, figures, held in parts[part]:
                print(f"{check:<50} {figures:<32} {'ok' if held else 'FAILED'}", flush=True)
                failed |= not held
    sys.exit(failed)


if __name__ == "__main__":
    main()
