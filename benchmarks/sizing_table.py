"""The sizing table of docs/memory.md, made by `mpt plan`'s own code from each model's dimensions alone."""

import json
import tempfile
from pathlib import Path

from mpt.config import parse_config
from mpt.memory.forecast import forecast

GIB = 2**30
HOST_GIB, TOKENS, BATCH_SIZE = 64, 1024, 16
CARDS = [(8,), (24,), (24, 8), (24, 24)]
# The dimensions of each model: type, width, MLP width, layers, heads, key heads, words, tied.
MODELS = {
    "Qwen2.5 0.5B": ("qwen2", 896, 4864, 24, 14, 2, 151936, True),
    "Llama 3.2 1B": ("llama", 2048, 8192, 16, 32, 8, 128256, True),
    "Llama 3.2 3B": ("llama", 3072, 8192, 28, 24, 8, 128256, True),
    "Llama 3.1 8B": ("llama", 4096, 14336, 32, 32, 8, 128256, False),
    "Qwen3 14B": ("qwen3", 5120, 17408, 40, 40, 8, 151936, False),
    "Qwen3 32B": ("qwen3", 5120, 25600, 64, 64, 8, 151936, False),
    "Qwen3 30B-A3B": ("qwen3_moe", 2048, 6144, 48, 32, 4, 151936, False),
}
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "head_dim": 128}
KEYS = [
    *("model_type", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "vocab_size", "tie_word_embeddings"),
]
LORA = {"lora": {"targets": ["all-linear"]}}
METHODS = {"in full": {}, "LoRA": LORA, "QLoRA": LORA | {"quantize": "nf4"}}


def cell(folder: Path, method: dict, cards: tuple[int, ...]) -> str:
    keys = {
        "model": {"hf": str(folder), **method},
        "data": {"train": str(folder / "unread.jsonl"), "max_length": TOKENS},
        "optimizer": {"lr": 1e-5},
        "train": {"batch_size": BATCH_SIZE},
        "precision": {"mode": "bf16"},
    }
    decision = forecast(parse_config(keys, folder), [size * GIB for size in cards], HOST_GIB * GIB).decision
    if not decision.fits:
        return "no"
    plan = decision.plan
    used = [worker for worker in plan.workers if worker.used]
    measures = {
        "first card": len(used) < len(cards),
        f"offload {plan.offload}": plan.offload != "none",
        f"shard {plan.sharding}": plan.sharding in ("optimizer", "full") and plan.offload == "none",
        f"stages {' + '.join(str(worker.blocks) for worker in used)}": plan.sharding == "pipeline",
        "recompute": any(worker.gradient_checkpointing and not worker.streamed_blocks for worker in used),
    }
    return ", ".join(name for name, taken in measures.items() if taken) or "yes"


def main() -> None:
    print(
        "| model | training | " + " | ".join(" + ".join(map(str, cards)) + " GiB" for cards in CARDS) + " |"
    )
    print("|---" * (2 + len(CARDS)) + "|")
    for name, sizes in MODELS.items():
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            settings = dict(zip(KEYS, sizes, strict=True)) | (EXPERTS if "moe" in sizes[0] else {})
            (folder / "config.json").write_text(json.dumps(settings))
            (folder / "unread.jsonl").touch()
            for label, method in METHODS.items():
                print(f"| {name} | {label} | " + " | ".join(cell(folder, method, c) for c in CARDS) + " |")


if __name__ == "__main__":
    main()
