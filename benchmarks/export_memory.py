"""The peak resident memory of `mpt export`, for a Llama in bf16 and for one with ten times the blocks.

Each export runs in a process of its own, and mapped pages count. Linux only.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models

from mpt.config import dump_config, parse_config
from mpt.runs.folder import RunFolder
from mpt.tasks.build import build_data, build_model
from mpt_cli.views.terminal import make_console, show, table

LORA = {"lora": {"targets": ["all-linear"]}}
# The model's settings, the export's options, and whether the base is read from its own files, as a hub's is.
JOBS = {
    "adapter": (LORA, [], True),
    "merge": (LORA, ["--merge"], True),
    "merge, base in the run": (LORA, ["--merge"], False),
    "QLoRA merge": (LORA | {"quantize": "nf4"}, ["--merge"], True),
    "full fine-tune": ({}, ["--dtype", "bf16"], False),
}
MEASURED = """
import atexit, pathlib
from mpt_cli.main import app
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text()))
app()
"""


def save_base(folder: Path, blocks: int, width: int) -> None:
    words = Tokenizer(models.WordLevel({str(index): index for index in range(4096)}, "0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="1").save_pretrained(folder)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": 8}
    config = transformers.LlamaConfig(vocab_size=4096, num_hidden_layers=blocks, **sizes)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def save_run(run: RunFolder, base: Path, settings: dict, base_apart: bool) -> None:
    """Write the files that a finished run has. Its weights' values make no difference, so nothing trains."""
    from mpt.checkpoint.tensors import write_tensors

    run.path.mkdir()
    (data := run.path / "data.jsonl").write_text(json.dumps({"text": "2"}) + "\n")
    keys = {"model": {"hf": str(base), **settings}, "data": {"train": str(data)}, "optimizer": {"lr": 1e-4}}
    config = parse_config(keys | {"train": {"steps": 1}}, run.path)
    run.config.write_text(dump_config(config))
    built = build_model(config, build_data(config))
    built.save_assets(run.path)
    weights = dict(built.module.named_parameters())
    write_tensors(run.model, {name: weight for name, weight in weights.items() if weight.requires_grad})
    if built.adapter_only and not base_apart:
        write_tensors(run.frozen, {name: w.bfloat16() for name, w in weights.items() if not w.requires_grad})


def peak_mib(arguments: list) -> float:
    ended = subprocess.run([sys.executable, "-c", MEASURED, *arguments], capture_output=True, text=True)
    if ended.returncode:
        sys.exit(ended.stderr)
    return int(re.search(r"VmHWM:\s*(\d+)", ended.stdout)[1]) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=4)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    options = parser.parse_args()
    peaks: dict[str, list[float]] = {name: [] for name in ("the base's files", *options.jobs)}
    for blocks in (options.blocks, 10 * options.blocks):
        with tempfile.TemporaryDirectory() as folder:
            base, run, out = Path(folder, "base"), RunFolder(Path(folder, "run")), Path(folder, "out")
            save_base(base, blocks, options.width)
            peaks["the base's files"].append(sum(file.stat().st_size for file in base.iterdir()) / 2**20)
            for name in options.jobs:
                settings, flags, base_apart = JOBS[name]
                save_run(run, base, settings, base_apart)
                peaks[name].append(peak_mib(["export", run.path, out, *flags]))
                for made in (run.path, out):
                    shutil.rmtree(made)
    rows = [
        [name, f"{few:.0f} MiB", f"{many:.0f} MiB", f"{many / few:.2f}×"]
        for name, (few, many) in peaks.items()
    ]
    show(
        make_console(),
        table(["", f"{options.blocks} blocks", f"{10 * options.blocks} blocks", "growth"], rows),
    )


if __name__ == "__main__":
    main()
