"""What `precision.mode: auto` takes for pretrained models, against how a plain loop trains in each precision.

    python benchmarks/auto_precision.py [NAME ...]

The plain loop fine-tunes each model from the same weights on the same batches, in fp32 and under autocast in
each half precision that this machine has. A precision trains as well if the mean of its last losses is
within a tenth of the fall in fp32's loss. The images are scikit-learn's digits (from UCI, CC BY 4.0).
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import torch
import transformers as hf
from conversations import conversations
from memory_plan import LLAMA, train
from PIL import Image
from sklearn.datasets import load_digits

from mpt.devices.local import DTYPES, device_for

STEPS, BATCH_SIZE, LENGTH, LR = 12, 8, 64, 5e-5
MODELS = {
    "ResNet-50": ("microsoft/resnet-50", "image-classification", hf.AutoModelForImageClassification),
    "ViT": ("google/vit-base-patch16-224", "image-classification", hf.AutoModelForImageClassification),
    "BERT": ("google-bert/bert-base-uncased", "classification", hf.AutoModelForSequenceClassification),
    "T5": ("google-t5/t5-small", "seq2seq", hf.AutoModelForSeq2SeqLM),
    "SmolLM2": (LLAMA, "causal-lm", hf.AutoModelForCausalLM),
}


def write_records(folder: Path, task: str) -> list[dict]:
    count = STEPS * BATCH_SIZE
    turns = [[turn["content"] for turn in each["messages"]] for each in conversations()[:count]]
    if task == "image-classification":
        records = []
        for number, (pixels, digit) in enumerate(zip(*load_digits(n_class=2, return_X_y=True), strict=True)):
            Image.fromarray((15 * pixels).reshape(8, 8).astype("uint8")).save(
                path := folder / f"{number}.png"
            )
            records.append({"image": str(path), "label": int(digit)})
    elif task == "classification":
        records = [{"text": asked, "label": int(asked.startswith("What"))} for asked, _ in turns]
    elif task == "seq2seq":
        records = [{"prompt": asked, "completion": answer} for asked, answer in turns]
    else:
        records = [{"text": answer} for _, answer in turns]
    (folder / "train.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records[:count]))
    return records[:count]


def batch_of(processor, task: str, records: list[dict]) -> dict:
    def encode(key: str) -> dict:
        texts = [each[key] for each in records]
        return dict(processor(texts, padding=True, truncation=True, max_length=LENGTH, return_tensors="pt"))

    def labels(encoded: dict) -> torch.Tensor:
        return encoded["input_ids"].masked_fill(encoded["attention_mask"] == 0, -100)

    if task == "seq2seq":
        return encode("prompt") | {"labels": labels(encode("completion"))}
    if task == "causal-lm":
        return encode("text") | {"labels": labels(encode("text"))}
    classes = {"labels": torch.tensor([each["label"] for each in records])}
    if task == "classification":
        return encode("text") | classes
    images = [Image.open(each["image"]).convert("RGB") for each in records]
    return dict(processor(images, return_tensors="pt")) | classes


def plain_loop(name: str, batches: list[dict], precision: str) -> tuple[list[float], float]:
    """Return the losses, and the median time of a step."""
    repository, task, loader = MODELS[name]
    torch.manual_seed(0)
    head = {"num_labels": 2, "ignore_mismatched_sizes": True} if task.endswith("classification") else {}
    model = loader.from_pretrained(repository, dtype=torch.float32, **head).train()
    optimizer = torch.optim.AdamW(model.parameters(), LR * (10 if name == "ResNet-50" else 1), fused=True)
    scaler, losses, seconds = torch.amp.GradScaler("cpu", enabled=precision == "fp16"), [], []
    for batch in batches:
        started = time.perf_counter()
        with torch.autocast("cpu", DTYPES[precision], enabled=precision != "fp32"):
            loss = model(**batch).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - started)
    return losses, statistics.median(seconds)


def chosen_by_mpt(name: str, folder: Path) -> str:
    repository, task, _ = MODELS[name]
    config = {
        "model": {"hf": repository, "task": task},
        "data": {"train": "train.jsonl"} | ({} if task.startswith("image") else {"max_length": LENGTH}),
        "optimizer": {"lr": LR},
        "train": {"steps": 1, "batch_size": BATCH_SIZE},
        "distributed": {"workers": [{"device": "cpu", "threads": torch.get_num_threads()}]},
    }
    (folder / "train.yaml").write_text(json.dumps(config))
    return train(folder / "train.yaml")["workers"][0]["precision"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODELS))
    hf.logging.set_verbosity_error()
    for name in parser.parse_args().names or MODELS:
        repository, task, _ = MODELS[name]
        with tempfile.TemporaryDirectory() as scratch:
            records = write_records(Path(scratch), task)
            reader = hf.AutoImageProcessor if task.startswith("image") else hf.AutoTokenizer
            processor, starts = reader.from_pretrained(repository), range(0, len(records), BATCH_SIZE)
            batches = [batch_of(processor, task, records[start:][:BATCH_SIZE]) for start in starts]
            exact, seconds = plain_loop(name, batches, "fp32")
            end, facts = statistics.mean(exact[-4:]), []
            for half in sorted(device_for("cpu").native_halves()):
                losses, faster = plain_loop(name, batches, half)
                own = statistics.mean(losses[-4:])
                verdict = "as well" if own - end <= abs(exact[0] - end) / 10 else "WORSE"
                facts.append(f"{half} ends at {own:.3f} ({verdict}), {seconds / faster:.2f}× as fast")
            chosen = chosen_by_mpt(name, Path(scratch))
        print(
            f"{name}: fp32 from {exact[0]:.3f} to {end:.3f}; {'; '.join(facts)}; auto takes {chosen}",
            flush=True,
        )


if __name__ == "__main__":
    main()
