"""Jobs that no worker could hold alone, on capped CPU workers, from training to a GGUF file. Linux only.

    python benchmarks/pooled_memory.py [--only NAME] [--keep FOLDER] [--train-only]

Each job trains, saves and resumes. Then `mpt eval`, `mpt predict`, `mpt chat` and the exports use the run
under the same caps. A worker's peak is the kernel's count, set-up included. The GGUF needs llama.cpp.

The large model is SmolLM2-360M-Instruct, made deeper until its fp32 files take 2 GiB. The added blocks
start as the identity, so it answers as the pretrained model does.
"""

import argparse
import contextlib
import copy
import json
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
from memory_plan import LARGER_LLAMA, LLAMA, MIB, MPT, chat_job, train, write_job

DEPTH = 50
LLAMA_CPP = ("llama-", "convert_hf_to_gguf")
QUESTION = "What is the capital of France?"


@dataclass(frozen=True)
class Case:
    name: str
    caps: list[str]
    lora: bool = True
    keys: tuple[str, ...] = ()


CASES = [
    Case("LoRA by stages", ["2.4GiB", "1.45GiB"], keys=("distributed.offload=none",)),
    Case("LoRA by streaming", ["1.2GiB"]),
    Case("QLoRA by stages", ["1.15GiB", "1.05GiB"], keys=("model.quantize=nf4", "distributed.offload=none")),
    Case("QLoRA by streaming", ["1.1GiB"], keys=("model.quantize=nf4",)),
    Case("In full by stages", ["2.4GiB", "1.8GiB"], lora=False, keys=("distributed.sharding=pipeline",)),
]


def write_large_model(folder: Path) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(LARGER_LLAMA, dtype=torch.float32).requires_grad_(False)
    blocks = model.model.layers
    for source in list(blocks)[len(blocks) - DEPTH :]:
        blocks.append(added := copy.deepcopy(source))
        added.self_attn.o_proj.weight.zero_()
        added.mlp.down_proj.weight.zero_()
    model.config.num_hidden_layers = len(blocks)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(LARGER_LLAMA).save_pretrained(folder)


def fits_one_worker(config: Path, case: Case) -> bool:
    """Ask the planner whether the larger worker could hold the job by itself."""
    alone = json.dumps([{"device": "cpu", "memory": case.caps[0]}])
    keys = f"distributed.workers={alone}", "distributed.sharding=none", "distributed.offload=none"
    status = subprocess.run([MPT, "plan", config, *case.keys, *keys], capture_output=True).returncode
    if status not in (0, 1):
        raise RuntimeError(f"mpt plan {config} failed")
    return status == 0


def training_rows(config: Path, case: Case) -> list[list[str]]:
    first, resumed = train(config, *case.keys), train(config, "train.steps=3")
    restarts = str(resumed["launches"] - 2)
    alone, rows = "yes" if fits_one_worker(config, case) else "no", []
    for worker, again in zip(first["workers"], resumed["workers"], strict=True):
        cap, plan = worker["memory_bytes"], worker["planned_peak_bytes"]
        peak = max(worker["peak_bytes"], again["peak_bytes"])
        held = peak <= cap and resumed["steps"] == 3
        blocks = f"{worker['blocks']} ({worker['streamed_blocks']} streamed)"
        sizes = (f"{size / MIB:,.0f}" for size in (cap, plan, peak))
        rows.append(
            [case.name, alone, blocks, *sizes, f"{peak / plan - 1:+.0%}", restarts, "yes" if held else "NO"]
        )
    return rows


def peaks_of(*arguments: object, typed: str = "") -> tuple[list[int], dict[str, int], str]:
    """Run mpt. Return its own processes' peaks, the highest first, llama.cpp's by name, and its output."""
    peaks: dict[tuple[int, str], int] = {}
    with tempfile.TemporaryFile("w+") as log, tempfile.TemporaryFile("w+") as output:
        command = psutil.Popen([MPT, *map(str, arguments)], stdin=subprocess.PIPE, stdout=output, stderr=log)
        command.stdin.write(typed.encode())
        command.stdin.close()
        while command.poll() is None:
            with contextlib.suppress(psutil.Error, OSError, IndexError):
                for process in (command, *command.children(recursive=True)):
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    peak = int(status.split("VmHWM:")[1].split()[0]) * 1024
                    names = [Path(word).name for word in process.cmdline()[:3]]
                    key = process.pid, next((each for each in names if each.startswith(LLAMA_CPP)), "")
                    peaks[key] = max(peaks.get(key, 0), peak)
            time.sleep(0.05)
        log.seek(0)
        output.seek(0)
        if command.returncode:
            raise RuntimeError(f"mpt {arguments[0]} failed:\n{log.read()}")
        printed = output.read()
    own = sorted((peak for (_, tool), peak in peaks.items() if not tool), reverse=True)
    tools = {tool: peak for (_, tool), peak in sorted(peaks.items(), key=lambda item: item[1]) if tool}
    return own, tools, printed


def using_row(config: Path, case: Case) -> list[str]:
    run, questions = config.with_name("run"), config.with_name("questions.jsonl")
    questions.write_text(json.dumps({"messages": [{"role": "user", "content": QUESTION}]}) + "\n")
    short, workers = ("--max-new-tokens", 8), len(case.caps)
    scoring, _, printed = peaks_of("eval", run, "--json")
    peaks = [
        scoring[:workers],
        peaks_of("predict", run, questions, "--out", config.with_name("answers.jsonl"), *short)[0][:workers],
        peaks_of("chat", run, *short, typed=f"{QUESTION}\n")[0][:1],
        peaks_of("export", run, config.with_name("adapter"))[0][:1] if case.lora else [],
        peaks_of("export", run, config.with_name("merged"), *["--merge"] * case.lora)[0][:1],
    ]
    own, tools, _ = peaks_of("export", run, config.with_name("model.gguf"), "--quantize", "q8_0")
    peaks.append(own[:1])
    report = json.loads((run / "report.json").read_text())
    caps = sorted((worker["memory_bytes"] for worker in report["workers"]), reverse=True)
    held = all(peak <= cap for each in peaks for peak, cap in zip(each, caps, strict=False))
    difference = json.loads(printed)["val_loss"] - report["final"]["val_loss"]
    sizes = (" + ".join(f"{peak / MIB:,.0f}" for peak in each) for each in (caps, *peaks))
    theirs = ", ".join(f"{tool} {peak / MIB:,.0f}" for tool, peak in tools.items())
    return [case.name, *sizes, "yes" if held else "NO", f"{difference:+.0e}", theirs]


def main() -> None:
    from mpt_cli.views.terminal import make_console, show, table

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default="", help="the cases whose names start so")
    parser.add_argument("--keep", type=Path, help="a folder for the model and the runs")
    parser.add_argument("--train-only", action="store_true")
    options, trained, used = parser.parse_args(), [], []
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (options.keep or Path(scratch)).absolute()).mkdir(exist_ok=True)
        if not (large := folder / "large").exists():
            write_large_model(large)
        for case in (each for each in CASES if each.name.startswith(options.only)):
            job = chat_job(folder, str(large) if case.lora else LLAMA, 128) | {"log": {"answers": 0}}
            config = write_job(folder, job, case.caps, case.lora)
            print(case.name, config, flush=True)
            trained += training_rows(config, case)
            used += [] if options.train_only else [using_row(config, case)]
    header = ["MiB", "fits one", "blocks", "cap", "plan", "peak", "against the plan", "restarts", "held"]
    show(make_console(), table(header, trained))
    if used:
        commands = ["eval", "predict", "chat", "adapter", "merge", "GGUF"]
        header = ["MiB", "caps", *commands, "held", "eval's loss less the report's", "llama.cpp"]
        show(make_console(), table(header, used))


if __name__ == "__main__":
    main()
