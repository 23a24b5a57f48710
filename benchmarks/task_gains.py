"""Does each task learn something real, from YAML alone? None of these figures is a timing.

    python benchmarks/task_gains.py [TASK ...] [--workers N] [--keep DIR]

seq2seq               t5-small translates the messages of git and coreutils into German
image-classification  microsoft/resnet-50 on Fashion-MNIST, saved as a folder of PNG files for each class
dpo                   SmolLM2-135M-Instruct, asked for German, learns to prefer it to the French translation
embedding             all-MiniLM-L6-v2 finds the German translation of an English message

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
SIZES = {
    "seq2seq": (960, 200),
    "image-classification": (2400, 500),
    "dpo": (80, 40),
    "embedding": (1600, 300),
}


def translations() -> list[tuple[str, str, str]]:
    """Messages of three to ten plain words, in English, German and French."""
    found: dict[str, dict[str, str]] = {"de": {}, "fr": {}}
    for language, messages in found.items():
        for program in ("git", "coreutils"):
            messages |= vars(gettext.translation(program, "/usr/share/locale", [language]))["_catalog"]
    rows = [(key, found["de"][key], found["fr"].get(key, "")) for key in found["de"] if isinstance(key, str)]
    rows = sorted(row for row in rows if all(PLAIN_WORDS.fullmatch(text) for text in row[:2]) and row[2])
    random.Random(0).shuffle(rows)
    return rows


def record(task: str, english: str, german: str, french: str) -> dict[str, Any]:
    if task == "seq2seq":
        return {"prompt": f"translate English to German: {english}", "completion": german}
    if task == "embedding":
        return {"anchor": english, "positive": german}
    prompt = [{"role": "user", "content": f"Translate into German: {english}"}]
    return {"prompt": prompt, "chosen": german, "rejected": french}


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


def write_data(task: str, folder: Path) -> tuple[int, int]:
    train, val = SIZES[task]
    if task == "image-classification":
        write_images(folder / "train", "train", train)
        write_images(folder / "val", "t10k", val)
        return train, val
    lines = [json.dumps(record(task, *row)) + "\n" for row in translations()[: val + train]]
    (folder / "val.jsonl").write_text("".join(lines[:val]))
    (folder / "train.jsonl").write_text("".join(lines[val:]))
    return len(lines) - val, val


def learns(task: str, folder: Path, workers: int) -> bool:
    train, val = write_data(task, folder)
    (folder / "train.yaml").write_text("\n".join(line.strip() for line in JOBS[task].splitlines()))
    mpt, options = (
        Path(sys.executable).with_name("mpt"),
        [f"distributed.workers={workers}", "precision.mode=fp32"],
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
