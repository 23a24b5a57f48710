"""A run as one GGUF file, made by llama.cpp's own tools, with a Modelfile for Ollama."""

import json
import shutil
import sys
from pathlib import Path

import torch
from torch import Tensor

from mpt.checkpoint.atomic_folder import draft_folder
from mpt.checkpoint.destination import modelfile_of
from mpt.checkpoint.durable import sync_path
from mpt.data.pretrained import Pretrained, quietly, read_origin
from mpt.export.card import write_card
from mpt.export.gguf_check import Expected, check_gguf
from mpt.export.llama_cpp import LlamaCpp
from mpt.models.hf_export import export_pretrained
from mpt.models.restore import RunModel
from mpt.runs.folder import RunFolder

_OUTTYPES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}
_READ = ("config.json", "tokenizer_config.json")


def export_gguf(
    run: RunFolder,
    weights: dict[str, Tensor],
    out: Path,
    dtype: torch.dtype,
    quantize: str | None,
    tools: LlamaCpp,
) -> list[str]:
    """Merge, convert, quantize and check. A file that fails is not kept. Returns remarks for the user."""
    saved = RunModel.read(run, weights)
    with draft_folder(out) as draft:
        folder, plain = draft / "model", draft / "plain.gguf"
        export_pretrained(run.path, weights, folder, dtype, run.adapter_config.is_file(), with_mtp=False)
        write_card(run, weights, folder, out.stem)  # the converter takes the base and the licence from it
        with quietly():
            files = Pretrained(str(folder), None, read_origin(run).get("trust_remote_code", False))
            expected = Expected.of(saved, files)
            multimodal = files.config.get_text_config() is not files.config
        suit_converter(folder, expected)
        _announce("Converting with llama.cpp")
        tools.convert(folder, plain, _OUTTYPES[dtype], out.stem)
        shutil.rmtree(folder)
        final = draft / "quantized.gguf" if quantize else plain
        if quantize:
            _announce(f"Quantizing to {quantize}")
            tools.quantize(plain, final, quantize)
        if tools.server is None:
            remarks = ["The file was not checked, since llama-server is neither built nor on PATH."]
        else:
            _announce("Checking the file in llama.cpp")
            remarks = check_gguf(tools, final, plain, saved, expected)
        if multimodal:
            remarks.append("The file holds the language model alone, so it takes only text.")
        length = saved.config.data.max_length or saved.spec.max_length
        (draft / "Modelfile").write_text(_modelfile(out.name, expected, length), "utf-8")
        for written, place in ((draft / "Modelfile", modelfile_of(out)), (final, out)):
            sync_path(written)
            written.replace(place)
        sync_path(out.parent)
    return remarks


def suit_converter(folder: Path, expected: Expected) -> None:
    """Put the run's stop token and added tokens where the converter looks for them."""
    tokenizer = expected.tokenizer
    config, settings = (json.loads((folder / name).read_bytes()) for name in _READ)
    if expected.stops:  # it never reads generation_config.json
        settings["eos_token"] = tokenizer.convert_ids_to_tokens(expected.stops[0])
        for part in (config, config.get("text_config", {})):
            part["eos_token_id"] = expected.stops[0]
    if expected.chat and isinstance(template := tokenizer.chat_template, str):
        if "eos_token" in template and settings.get("eos_token") != tokenizer.eos_token:
            template = (
                f"{{% set eos_token = {json.dumps(tokenizer.eos_token, ensure_ascii=False)} %}}{template}"
            )
        settings["chat_template"] = template
    # llama.cpp would put these around every prompt, even one from a template that writes neither.
    settings["add_bos_token"] = expected.prompts[0].tokens[0] == tokenizer.bos_token_id
    settings["add_eos_token"] = False
    # With a tokenizer.model, it finds added tokens only here, and transformers no longer writes them.
    settings["added_tokens_decoder"] = {
        index: token.__getstate__() for index, token in tokenizer.added_tokens_decoder.items()
    }
    for name, content in zip(_READ, (config, settings), strict=True):
        (folder / name).write_text(json.dumps(content, indent=2))


def _modelfile(name: str, expected: Expected, length: int | None) -> str:
    stops = expected.tokenizer.convert_ids_to_tokens(expected.stops + expected.other_stops)
    lines = [f"FROM {_quoted(f'./{name}')}"]
    lines += [f"PARAMETER stop {_quoted(stop)}" for stop in (*stops, expected.ending) if stop]
    lines += [f"PARAMETER num_ctx {length}"] if length else []
    return "\n".join(lines) + "\n"


def _quoted(text: str) -> str:
    """A Modelfile has no escapes."""
    return f'"""{text}"""' if '"' in text or "\n" in text else f'"{text}"'


def _announce(stage: str) -> None:
    print(f"{stage}...", file=sys.stderr, flush=True)
