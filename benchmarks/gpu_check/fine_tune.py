"""The check that runs `mpt bench --peers` on a chat LoRA. Nothing is downloaded.

    python -m benchmarks.gpu_check.fine_tune FOLDER [--small]

writes the job: a model of SmolLM2-135M's shape with random weights, its tokenizer, and the conversations.
"""

import importlib.util
import json
import sys
from pathlib import Path

from benchmarks.conversations import conversations
from benchmarks.gpu_check.session import Result, Session

TEMPLATE = (
    "{% for m in messages %}{{ m.role + '\\n' + m.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant\\n' }}{% endif %}"
)


def fine_tune(session: Session) -> Result:
    """Only the losses can fail. Speed and memory are reported."""
    if missing := [name for name in ("peft", "trl") if importlib.util.find_spec(name) is None]:
        return Result("skipped", f"{missing[0]} is not installed; `scripts/setup dev` installs it")
    folder = session.new_path()
    session.python("-m", __name__, folder, *["--small"] * session.rehearsal)
    options = [f"distributed.workers=['{session.devices[0]}']", "--peers", "--json", "--rounds=1"]
    options += ["--seconds=0.01"] * session.rehearsal
    output = session.mpt("bench", folder / "train.yaml", *options, limit=240, allow_failure=True)
    if not output.strip():
        return Result("failed", "`mpt bench --peers` ended without a report")
    report = json.loads(output)
    if report["problems"]:
        return Result(
            "failed", report["problems"][0].partition("\n")[0], report, "\n".join(report["problems"])
        )
    ours, *peers = report["results"]
    fastest = max(peers, key=lambda peer: peer["tokens_per_second"] or 0)
    speed, memory = (ours[key] / fastest[key] for key in ("tokens_per_second", "memory_bytes"))
    return Result(
        "passed", f"{speed:.2f}× the speed and {memory:.2f}× the memory of {fastest['name']}", report
    )


def write_job(folder: Path, small: bool) -> None:
    import torch
    import transformers
    from tokenizers import ByteLevelBPETokenizer

    records = conversations()[: 32 if small else None]
    backend = ByteLevelBPETokenizer()
    texts = (message["content"] for record in records for message in record["messages"])
    backend.train_from_iterator(texts, 512 if small else 8192, special_tokens=["<end>"], show_progress=False)
    folder.mkdir()
    backend.save(str(folder / "tokenizer.json"))
    transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"), eos_token="<end>", chat_template=TEMPLATE
    ).save_pretrained(folder / "model")
    shape = (512, 48, 64, 2) if small else (49152, 576, 1536, 30)
    sizes = dict(
        zip(("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"), shape, strict=True)
    )
    heads = {"num_attention_heads": 3 if small else 9, "num_key_value_heads": 3}
    torch.manual_seed(0)
    settings = transformers.LlamaConfig(
        **sizes, **heads, tie_word_embeddings=True, bos_token_id=0, eos_token_id=0
    )
    transformers.LlamaForCausalLM(settings).save_pretrained(folder / "model")
    (folder / "chats.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records), "utf-8")
    config = {
        "model": {"hf": str(folder / "model"), "lora": {"targets": ["all-linear"]}},
        "data": {"train": "chats.jsonl", "max_length": 512},
        "optimizer": {"lr": 2e-4},
        "train": {"batch_size": 2 if small else 16},
    }
    (folder / "train.yaml").write_text(json.dumps(config), "utf-8")


if __name__ == "__main__":
    write_job(Path(sys.argv[1]), "--small" in sys.argv)
