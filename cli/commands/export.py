"""`mpt export`."""

import enum
from pathlib import Path
from typing import Annotated

import typer


class Dtype(enum.StrEnum):
    fp32 = "fp32"
    bf16 = "bf16"
    fp16 = "fp16"


UNQUANTIZED = {"f32": Dtype.fp32, "bf16": Dtype.bf16}  # two of llama.cpp's types, which fp16 would round


class Format(enum.StrEnum):
    safetensors = "safetensors"
    state_dict = "state-dict"


def export(
    run_dir: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder from mpt train.")],
    out: Annotated[
        Path,
        typer.Argument(
            metavar="OUT",
            help="Where to write: a .safetensors, .pt or .gguf file, or a folder for a Hugging Face model.",
        ),
    ],
    checkpoint: Annotated[
        str | None,
        typer.Option(
            metavar="WHICH",
            help="The weights to export: final, best, latest, or a checkpoint's name or step number. "
            "By default final, which is the best after an early stop, or latest while the run trains.",
            show_default=False,
        ),
    ] = None,
    dtype: Annotated[
        Dtype | None,
        typer.Option(
            case_sensitive=False,
            help="The dtype in which floating-point weights are saved. By default fp32, or fp16 in GGUF.",
        ),
    ] = None,
    file_format: Annotated[
        Format | None,
        typer.Option(
            "--format",
            case_sensitive=False,
            help="The file format; state-dict is for torch.load. By default, it follows OUT's extension.",
        ),
    ] = None,
    ema: Annotated[
        bool,
        typer.Option(
            "--ema",
            help="Export the weights' exponential moving average. The run's config must have set ema.",
        ),
    ] = False,
    merge: Annotated[
        bool, typer.Option("--merge", help="Merge the LoRA adapter into the base model's weights.")
    ] = False,
    quantize: Annotated[
        str | None,
        typer.Option(metavar="TYPE", help="For a .gguf file: a type of llama.cpp's, such as q8_0 or q4_k_m."),
    ] = None,
    llama_cpp: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="For a .gguf file: a llama.cpp checkout. By default, LLAMA_CPP_DIR."
        ),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Replace OUT if it is a file. A folder is never replaced.")
    ] = False,
) -> None:
    """Save a trained model's weights for use without mpt."""
    from mpt.checkpoint.destination import choose_format, refuse_overwrite
    from mpt.config import load_config
    from mpt.errors import InputError
    from mpt.export.llama_cpp import LlamaCpp
    from mpt.runs.folder import RunFolder
    from mpt.runs.load import is_training
    from mpt.runs.next_commands import commands_after_export

    run = RunFolder(run_dir)
    if not run.config.is_file():
        raise InputError(f"{run_dir} is not a run folder: it has no {run.config.name}")
    model = load_config(run.config).model
    chosen = choose_format(out, file_format, model, merge, run)
    merge = merge or (chosen == "gguf" and run.adapter_config.is_file())
    adapter = run.adapter_config.is_file() and chosen == "pretrained"
    refuse_overwrite(run, out, chosen, force)
    if chosen == "gguf":
        tools = LlamaCpp.find(llama_cpp, quantize)
        dtype = dtype or UNQUANTIZED.get((quantize or "").lower(), Dtype.fp16)
    elif quantize or llama_cpp:
        raise InputError(f"--quantize and --llama-cpp are for GGUF. Name a file such as {out.stem}.gguf.")
    dtype = dtype or Dtype.fp32
    if checkpoint is None:
        checkpoint = "latest" if is_training(run) and not run.model.is_file() else "final"
        if checkpoint == "latest":
            print(f"info: {run_dir} is still training, so its latest checkpoint is used.")
    if checkpoint == "final" and not run.model.is_file():
        raise InputError(f"{run_dir} has no final weights, as it has not finished; try --checkpoint latest")

    from mpt.checkpoint.weights import load_weights, read_extra_state
    from mpt.devices.local import DTYPES
    from mpt.engine.weights import extra_state_entries

    with_base = merge or bool(model.freeze)  # a part of an adapter that is frozen is kept with the base
    weights, remarks = load_weights(run_dir, checkpoint, ema, with_base), []
    others = extra_state_entries(read_extra_state(run, checkpoint))
    if chosen == "gguf":
        from mpt.export.gguf import export_gguf

        remarks = export_gguf(run, weights, out, DTYPES[dtype], quantize, tools)
    elif chosen == "pretrained":
        from mpt.checkpoint.atomic_folder import atomic_folder
        from mpt.export.card import write_card
        from mpt.models.hf_export import export_pretrained

        with atomic_folder(out) as draft:
            remarks = export_pretrained(run_dir, weights, draft, DTYPES[dtype], merge)
            write_card(run, weights, draft, out.resolve().name, checkpoint, ema)
    else:
        from mpt.checkpoint.export import write_state_dict
        from mpt.checkpoint.tensors import write_tensors
        from mpt.models.merge import cast_lazily, lazy_weight, merge_lazily
        from mpt.models.restore import RunModel

        lazy = {name: lazy_weight(weight) for name, weight in weights.items()}
        if merge:
            _, lazy = merge_lazily(RunModel.read(run, weights).mapped())
        if chosen == "safetensors":
            write_tensors(out, cast_lazily(lazy, DTYPES[dtype]))
        else:
            write_state_dict(out, cast_lazily(lazy, DTYPES[dtype]), others)
    if others and chosen != "state-dict":
        remarks.append(f"{next(iter(others))} is not a tensor, so only an export to a .pt file holds it.")
    for remark in remarks:
        print(f"info: {remark}")
    lora = ", with the LoRA adapter merged in" if merge else ", the LoRA adapter alone" if adapter else ""
    print(f"Wrote {out}: {'EMA ' if ema else ''}weights ({checkpoint}) in {quantize or dtype}{lora}.")
    for purpose, command in commands_after_export(out, chosen):
        print(f"  {purpose:<8}{command}")
