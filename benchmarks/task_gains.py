"""Does each task learn something real, from YAML alone? None of these figures is a timing.

    python benchmarks/task_gains.py [TASK ...] [--workers N] [--keep DIR]

seq2seq               t5-small translates the messages of git and coreutils into German
image-classification  microsoft/resnet-50 on Fashion-MNIST, saved as a folder of PNG files for each class
vision-language       SmolVLM-256M-Instruct tells Fashion-MNIST's bags, boots and dresses apart, in bf16
dpo                   SmolLM2-135M-Instruct, asked for German, learns to prefer it to the French translation
embedding             all-MiniLM-L6-v2 finds the German translation of an English message
hard-negatives        the same, and each message has the three others that share most words as its negatives
text-pairs            the reranker ms-marco-MiniLM-L6-v2 tells a message's translation from that of another
regression            all-MiniLM-L6-v2 estimates what share of a message's words are German
multi-label           all-MiniLM-L6-v2 names the languages of a text that joins up to three messages
token-classification  all-MiniLM-L6-v2 finds the German and the French stretches in such a text

The translations are the work of those projects' translators, read from /usr/share/locale. It needs the
hub, the `hf` extra and Debian's `dataset-fashion-mnist`. It exits 1 if a task gains nothing.
"""

import argparse
import gettext
import gzip
import json
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

FASHION = Path("/usr/share/datasets/fashion-mnist")
CLOTHES = ["t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot"]
PLAIN_WORDS = re.compile(r"[^\W\d_][^\W\d_]*([ ,.'-]+[^\W\d_]+){2,9}\.?")

Row = tuple[str, str, str]

JOBS = {
    "seq2seq": """
        model: {hf: google-t5/t5-small}
        data: {train: train.jsonl, val: val.jsonl}
        optimizer: {lr: 5e-4}
        train: {epochs: 1, batch_size: 16}""",
    "image-classification": """
        model: {hf: microsoft/resnet-50}
        data: {train: train, val: val, image_size: 64}
        optimizer: {lr: 1e-3}
        schedule: {name: cosine}
        train: {epochs: 1, batch_size: 32}""",
    "vision-language": """
        model: {hf: HuggingFaceTB/SmolVLM-256M-Instruct, lora: {rank: 8, targets: all-linear}}
        data: {train: train.jsonl, val: val.jsonl, processor_args: {do_image_splitting: false}}
        optimizer: {lr: 1e-3}
        train: {epochs: 1, batch_size: 3, max_grad_norm: 1}""",
    "dpo": """
        model: {hf: HuggingFaceTB/SmolLM2-135M-Instruct, lora: {rank: 8}}
        data: {train: train.jsonl, val: val.jsonl}
        optimizer: {lr: 5e-4}
        train: {epochs: 1, batch_size: 8}""",
    "embedding": """
        model: {hf: sentence-transformers/all-MiniLM-L6-v2}
        data: {train: train.jsonl, val: val.jsonl}
        optimizer: {lr: 1e-4}
        train: {epochs: 1, batch_size: 32}""",
}
SCORING = """
    model: {hf: %s}
    data: {train: train.jsonl, val: val.jsonl}
    optimizer: {lr: 2e-4}
    schedule: {name: linear, warmup: 10%%}
    train: {epochs: 1, batch_size: 16, max_grad_norm: 1}"""
JOBS["hard-negatives"] = JOBS["embedding"]
JOBS["text-pairs"] = SCORING % "cross-encoder/ms-marco-MiniLM-L6-v2"
JOBS |= dict.fromkeys(
    ("regression", "multi-label", "token-classification"), SCORING % "sentence-transformers/all-MiniLM-L6-v2"
)
LANGUAGES = ("English", "German", "French")
SIZES = {
    "seq2seq": (960, 200),
    "image-classification": (2400, 500),
    "vision-language": (24, 12),
    "dpo": (80, 40),
    "embedding": (1600, 300),
    "hard-negatives": (320, 150),
    "text-pairs": (800, 200),
    "regression": (800, 200),
    "multi-label": (640, 200),
    "token-classification": (640, 200),
}


def translations() -> list[Row]:
    """Messages of three to ten plain words, in English, German and French."""
    found: dict[str, dict[str, str]] = {"de": {}, "fr": {}}
    for language, messages in found.items():
        for program in ("git", "coreutils"):
            messages |= vars(gettext.translation(program, "/usr/share/locale", [language]))["_catalog"]
    rows = [(key, found["de"][key], found["fr"].get(key, "")) for key in found["de"] if isinstance(key, str)]
    rows = sorted(row for row in rows if all(PLAIN_WORDS.fullmatch(text) for text in row[:2]) and row[2])
    random.Random(0).shuffle(rows)
    return rows


def record(task: str, row: Row, others: list[Row], draw: random.Random) -> dict[str, Any]:
    """Return the task's record of one message. `others` are the rest of its split."""
    english, german, french = row
    if task == "hard-negatives":
        words = set(english.lower().split())
        nearest = sorted(others, key=lambda other: -len(words.intersection(other[0].lower().split())))
        return {"query": english, "pos": [german], "neg": [other[1] for other in nearest[:3]]}
    if task == "text-pairs":
        matches = draw.randrange(2)
        return {"text": english, "text_pair": german if matches else draw.choice(others)[1], "label": matches}
    if task in ("regression", "multi-label", "token-classification"):
        chosen = draw.sample(range(3), draw.randint(1, 3))
        return mixed_record(task, {LANGUAGES[at]: draw.choice(others)[at].split()[:8] for at in chosen})
    if task == "seq2seq":
        return {"prompt": f"translate English to German: {english}", "completion": german}
    if task == "embedding":
        return {"anchor": english, "positive": german}
    prompt = [{"role": "user", "content": f"Translate into German: {english}"}]
    return {"prompt": prompt, "chosen": german, "rejected": french}


def mixed_record(task: str, parts: dict[str, list[str]]) -> dict[str, Any]:
    """Return the record of a text that joins some words of each of these languages."""
    words = [word for part in parts.values() for word in part]
    if task == "regression":
        return {"text": " ".join(words), "label": len(parts.get("German", ())) / len(words)}
    if task == "multi-label":
        return {"text": " ".join(words), "label": list(parts)}
    tags = [
        "O" if language == "English" else f"{'I' if at else 'B'}-{language}"
        for language, part in parts.items()
        for at in range(len(part))
    ]
    return {"tokens": words, "tags": tags}


def write_images(folder: Path, part: str, count: int) -> None:
    images, labels = (
        np.frombuffer(
            gzip.decompress((FASHION / f"{part}-{name}-ubyte.gz").read_bytes()), "u1", offset=header
        )
        for name, header in (("images-idx3", 16), ("labels-idx1", 8))
    )
    for index, pixels in enumerate(images.reshape(-1, 28, 28)[:count]):
        (folder / CLOTHES[labels[index]]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / CLOTHES[labels[index]] / f"{index}.png")


def write_questions(folder: Path, name: str, count: int) -> None:
    """Write as many records of each of three classes. An answer is one token, and then the end token."""
    records = [
        {"image": str(path.relative_to(folder)), "query": "What is it?", "response": kind}
        for kind in ("bag", "boot", "dress")
        for path in sorted((folder / name / kind).iterdir())[: count // 3]
    ]
    (folder / f"{name}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))


def write_data(task: str, folder: Path) -> tuple[int, int]:
    train, val = SIZES[task]
    if task == "vision-language":
        for name, part, count in ("train", "train", train), ("val", "t10k", val):
            write_images(folder / name, part, 10 * count)
            write_questions(folder, name, count)
        return train, val
    if task == "image-classification":
        write_images(folder / "train", "train", train)
        write_images(folder / "val", "t10k", val)
        return train, val
    rows, draw = translations()[: val + train], random.Random(0)
    for name, split in ("val", rows[:val]), ("train", rows[val:]):
        records = (record(task, row, split[:at] + split[at + 1 :], draw) for at, row in enumerate(split))
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    return len(rows) - val, val


def learns(task: str, folder: Path, workers: int) -> bool:
    train, val = write_data(task, folder)
    (folder / "train.yaml").write_text("\n".join(line.strip() for line in JOBS[task].splitlines()))
    mpt, options = (
        Path(sys.executable).with_name("mpt"),
        [
            f"distributed.workers={workers}",
            f"precision.mode={'bf16' if task == 'vision-language' else 'fp32'}",
        ],
    )
    before = json.loads(subprocess.check_output([mpt, "eval", "train.yaml", "--json"], cwd=folder))
    subprocess.run(
        [mpt, "train", "train.yaml", "--run-dir", "run", *options], cwd=folder, check=True, stdout=sys.stderr
    )
    after = json.loads((folder / "run/report.json").read_bytes())["final"]
    print(f"{task}: {train} samples, {val} held out")
    for name in filter(after.__contains__, before):
        print(f"  {name:<22}{before[name]:8.3f} to {after[name]:.3f}")
    return after["val_loss"] < before["val_loss"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tasks", nargs="*", metavar="TASK")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the data and the runs")
    arguments = parser.parse_args()
    if unknown := set(arguments.tasks) - set(JOBS):
        parser.error(f"there is no task {unknown.pop()}")
    results = []
    for task in arguments.tasks or JOBS:
        with tempfile.TemporaryDirectory() as folder:
            (place := Path(arguments.keep or folder, task)).mkdir(parents=True)
            results.append(learns(task, place, arguments.workers))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
