"""Do adapters on every linear layer, warm-up, decay and clipping give a lower held-out loss?

    python benchmarks/recipe.py [--samples 128] [--batch-size 4] [--seed 0]

Each recipe trains SmolLM2-135M-Instruct with LoRA, in bf16, for one epoch of the short conversations among
those of conversations.py. All see the same samples in the same order.
"""

import argparse
import json
import tempfile
from pathlib import Path

from conversations import conversations

import mpt

MODEL, HELD_OUT, MAX_CHARACTERS = "HuggingFaceTB/SmolLM2-135M-Instruct", 64, 200
EVERY_LAYER = ["model.lora.targets=all-linear"]
SCHEDULE = ["schedule.name=cosine", "schedule.warmup=10%", "train.max_grad_norm=1"]
RECIPES = [
    ("2e-4", "peft's targets", []),
    ("2e-4", "every linear layer", EVERY_LAYER),
    ("2e-4", "that, with warm-up, decay and clipping", EVERY_LAYER + SCHEDULE),
    ("2e-3", "peft's targets", []),
    ("2e-3", "every linear layer", EVERY_LAYER),
    ("2e-3", "that, with warm-up, decay and clipping", EVERY_LAYER + SCHEDULE),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--samples", type=int, default=128)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    short = [r for r in conversations() if sum(len(m["content"]) for m in r["messages"]) <= MAX_CHARACTERS]
    print("| learning rate | recipe | held-out loss |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        data = {"train": f"{scratch}/train.jsonl", "val": f"{scratch}/val.jsonl"}
        for name, records in (("val", short[:HELD_OUT]), ("train", short[HELD_OUT:][: options.samples])):
            Path(data[name]).write_text("".join(json.dumps(record) + "\n" for record in records))
        config = {
            "seed": options.seed,
            "model": {"hf": MODEL, "lora": {"rank": 8, "alpha": 16}},
            "data": data,
            "train": {"epochs": 1, "batch_size": options.batch_size},
            "precision": {"mode": "bf16"},
            "log": {"answers": 0},
            "distributed": {"workers": [{"device": "cpu", "threads": 1}]},
        }
        for number, (rate, title, keys) in enumerate(RECIPES):
            mpt.train(config, f"optimizer.lr={rate}", *keys, run_dir=(run := Path(scratch, str(number))))
            loss = json.loads((run / "report.json").read_text())["final"]["val_loss"]
            print(f"| {rate} | {title} | {loss:.3f} |", flush=True)


if __name__ == "__main__":
    main()
