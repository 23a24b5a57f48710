"""An exported folder's model card. It is made to be published, so it holds no path, secret or record."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

import yaml
from torch import Tensor

from mpt.checkpoint import store
from mpt.data.pretrained import ADAPTER_CONFIG, read_origin
from mpt.errors import InputError
from mpt.models.hf_export import QUANTIZED_BASES, QUANTIZED_EXPERTS
from mpt.models.restore import RunModel
from mpt.runs.folder import RunFolder
from mpt.runs.load import REPORT_ROWS, is_run, load_run
from mpt.runs.next_commands import EXAMPLE
from mpt.tasks.table import TASKS

CARD = "README.md"
_LICENCE_KEYS = ("license", "license_name")


def write_card(
    run: RunFolder,
    weights: dict[str, Tensor],
    folder: Path,
    title: str,
    checkpoint: str = "final",
    ema: bool = False,
) -> None:
    """Write README.md and example.py into `folder`, which holds the export of the run's `weights`."""
    saved, origin = RunModel.read(run, weights), read_origin(run)
    task, adapter = TASKS[saved.spec.task], (folder / ADAPTER_CONFIG).is_file()
    base = origin["hf"] if origin.get("revision") else None  # without a commit, it is a local folder
    licence = _licence(saved)
    library = "sentence-transformers" if (folder / "modules.json").is_file() else "transformers"
    header = {
        "base_model": base,
        "base_model_relation": base and ("adapter" if adapter else "finetune"),
        **licence,
        "library_name": "peft" if adapter else library,
        "pipeline_tag": task.pipeline_tag,
        "tags": ["mpt-train"],
    }
    named = licence.get("license_name") or licence.get("license")
    facts = {
        "Base model": f"`{base}`, at commit `{origin['revision'][:12]}`" if base else "a local model",
        "Licence of the base": _plain(named)
        if named
        else "not known. Look it up before you share this model",
        "Task": task.name,
        "Training": _method(origin, adapter),
    }
    snippet = _snippet(saved, origin, folder, base)
    parts = [
        f"---\n{yaml.safe_dump({key: value for key, value in header.items() if value}, sort_keys=False)}---",
        f"# {_plain(title)}",
        "\n".join(f"- **{name}:** {fact}" for name, fact in facts.items()),
        *_metrics(run, checkpoint, ema),
        "## Use",
        *([QUANTIZED_EXPERTS] if adapter and origin.get("quantized_experts") else []),
        f"```python\n{snippet}```",
    ]
    (folder / CARD).write_text("\n\n".join(parts) + "\n", "utf-8")
    if saved.pretrained is not None or not adapter:  # or the snippet needs the user's own model
        (folder / EXAMPLE).write_text(snippet, "utf-8")


def _plain(text: str) -> str:
    """Escape what Markdown or HTML would act on."""
    return re.sub(r"([\\`*<>\[\]|&])", r"\\\1", " ".join(text.split()))


def _licence(saved: RunModel) -> dict[str, str]:
    """Return what the base's own card says of its licence."""
    from huggingface_hub import metadata_load

    if saved.pretrained is not None:
        with contextlib.suppress(InputError, ValueError, yaml.YAMLError):
            if file := saved.pretrained.published.file(CARD):
                said = metadata_load(file) or {}
                return {key: said[key] for key in _LICENCE_KEYS if isinstance(said.get(key), str)}
    return {}


def _method(origin: dict[str, Any], adapter: bool) -> str:
    if not (lora := origin.get("lora")):
        return "a fine-tune without an adapter, with mpt"
    base = f" on a base in {origin['quantize']}" if origin.get("quantize") else ""
    held = "This folder holds the adapter alone" if adapter else "The adapter is merged into the weights"
    return f"LoRA of rank {lora['rank']}{base}, with mpt. {held}"


def _metrics(folder: RunFolder, checkpoint: str, ema: bool) -> list[str]:
    """Return a table of the validation before training and that of the exported weights, if they had one."""
    if not is_run(folder.path):
        return []
    run = load_run(folder.path, REPORT_ROWS)
    after = run.final_validation
    if checkpoint != "final":
        step = store.read_named(
            folder.checkpoints, checkpoint, lambda path: int(path.name.rpartition("-")[2])
        )
        after = next((each for each in run.validations if each.step == step), None)
    elif after and not run.restored and after.step != run.step:
        after = None
    if after is None:
        return ["## Metrics", "These weights were not validated."]
    before = run.initial.metrics if run.initial else {}
    rows = [f"| on the validation data | before training | after {after.step:,} steps |", "|---|---|---|"]
    for name, value in after.metrics.items():
        if name.startswith("val_ema_") == ema:
            name = name.replace("val_ema_", "val_", 1)
            cells = ("not measured" if each is None else f"{each:.4g}" for each in (before.get(name), value))
            rows.append(f"| {_plain(name)} | {' | '.join(cells)} |")
    return ["## Metrics", "\n".join(rows)]


def _snippet(saved: RunModel, origin: dict[str, Any], folder: Path, base: str | None) -> str:
    start = 'path = "."  # this folder, or its name on the hub\n'
    head, adapter = saved.spec.head, (folder / ADAPTER_CONFIG).is_file()
    trust = ["trust_remote_code=True"] if origin.get("trust_remote_code") else []
    if saved.pretrained is None or head is None:  # the user's own code built the model, and fed it
        if adapter:
            load = "model = peft.PeftModel.from_pretrained(model, path)  # on the model that your code builds"
            return f"import peft\n\n{start}{load}\n"
        (kind,) = json.loads((folder / "config.json").read_bytes())["architectures"]
        return f"import transformers\n\n{start}model = transformers.{kind}.from_pretrained(path)\n"
    loader = f"transformers.{saved.pretrained.auto_class(head.auto_class)}.from_pretrained"
    load = f"model = {loader}({', '.join(['path', *trust])})\n"
    if adapter:
        load = _adapter_lines(saved, origin, loader, base, trust)
    code = TASKS[saved.spec.task].snippet(saved.spec, load)
    imports = "".join(f"import {name}\n" for name in ("peft", "transformers") if f" {name}." in code)
    return f"{imports}\n{start}{code}".lstrip()


def _adapter_lines(
    saved: RunModel, origin: dict[str, Any], loader: str, base: str | None, trust: list[str]
) -> str:
    """An adapter's base comes with its own config, so all that the run changed in it is passed again."""
    assert saved.pretrained is not None
    given = {"revision": origin["revision"]} if base else {}
    given |= origin.get("args", {}) | saved.spec.args
    if "id2label" not in given and "num_labels" in saved.config.model.args:
        given["num_labels"] = saved.pretrained.config.num_labels
    text_padding = (
        None if hasattr(saved.pretrained.config, "pad_token_id") else given.pop("pad_token_id", None)
    )
    arguments = [
        repr(base) if base else "peft.PeftConfig.from_pretrained(path).base_model_name_or_path",
        *trust,
    ]
    arguments += [f"{key}={value!r}" for key, value in given.items()]
    if origin.get("quantize") and not origin.get("quantized_files"):
        packing = QUANTIZED_BASES[origin["quantize"]]
        arguments.append(f"quantization_config=transformers.BitsAndBytesConfig({packing})")
    lines = [f"base = {loader}(", *(f"    {argument}," for argument in arguments), ")"]
    if text_padding is not None:
        lines.append(f"base.config.get_text_config().pad_token_id = {text_padding}")
    if origin.get("new_tokens"):
        lines.append(f"base.resize_token_embeddings({saved.pretrained.config.get_text_config().vocab_size})")
    if saved.spec.generates:
        lines.append("base.generation_config = transformers.GenerationConfig.from_pretrained(path)")
    return "\n".join([*lines, "model = peft.PeftModel.from_pretrained(base, path)\n"])
