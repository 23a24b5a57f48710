"""Loading a Hugging Face model, without any adapter, with the head that its task asks for."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import psutil
import torch
from torch import nn

from mpt.data.pretrained import HUB_ARGS, Pretrained, quietly
from mpt.errors import InputError
from mpt.extras import require
from mpt.models.experts import stacked_weights
from mpt.models.mapped import is_mapped, spilled
from mpt.models.quantize import unpack_checkpoint
from mpt.models.spec import Head, ModelSpec
from mpt.models.stored_dtypes import StoredWeights, initialize_in_fp32, weight_files
from mpt.runs.events import Note
from mpt.runs.units import listed

# Unasked, transformers would download kernels on a GPU and swap them in for layers that mpt has checked.
LOADING = {"dtype": torch.float32, "use_kernels": False}
_CONSTRUCTOR_ARGS = ("attn_implementation", "experts_implementation", "add_pooling_layer")
_LABEL_ARGS = ("id2label", "label2id", "num_labels")
_UNPACKED_BY_TRANSFORMERS = ("fp8", "mxfp4", "compressed-tensors")
# These suit the answers that the base was trained on, and would overrule what a fine-tune has taught.
_ANSWER_RULES = (
    "min_length",
    "min_new_tokens",
    "length_penalty",
    "exponential_decay_length_penalty",
    "no_repeat_ngram_size",
    "encoder_no_repeat_ngram_size",
    "repetition_penalty",
    "encoder_repetition_penalty",
    "forced_bos_token_id",
)


@dataclass
class Base:
    model: Any
    fresh: list[str] = field(default_factory=list)  # the weights that its files lacked
    notes: list[Note] = field(default_factory=list)
    quantized: str | None = None  # `nf4` or `int8`, if its files are
    unquantized: list[str] = field(default_factory=list)  # the layers that such files hold in full


def load_base(args: dict[str, Any], spec: ModelSpec, pretrained: Pretrained, as_stored: bool = False) -> Base:
    """Load the weights in fp32, or with `as_stored` in the type of their files, which are only mapped."""
    assert spec.head is not None
    loader, published = _auto_class(spec.head, pretrained), pretrained.published
    given, args = args, LOADING | args | _head_args(spec, pretrained) | published.options
    method = _quantization(published, args).get("quant_method")
    args |= _unpacking_args(method, published, args)
    generator_state = torch.get_rng_state()
    with pretrained.loading(f"{spec.task} model"), quietly():
        files = weight_files(published, args)
        if stored := StoredWeights(files) if as_stored and not method else None:
            args["dtype"] = stored.dtype
        # A few workers may each load it, and leave room for all else.
        is_large = sum(file.stat().st_size for file in files) > psutil.virtual_memory().available / 4
        with _spilling_experts() if as_stored and is_large else contextlib.nullcontext():
            # An auto class first looks for an adapter, and that lookup reads only `adapter_kwargs`.
            asked = {"adapter_kwargs": dict(published.hub), **args, "output_loading_info": True}
            model, report = loader.from_pretrained(published.name, **asked)
        if stored:
            initialize_in_fp32(model, generator_state)
    fresh = sorted({*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])})
    base = Base(model, fresh, _fresh_notes(pretrained.name, fresh, spec.head))
    if stored and (rounded := stored.undo_rounding(model, report["unexpected_keys"])):
        del model, base, stored
        torch.set_rng_state(generator_state)
        base = load_base(given, spec, pretrained)
        message = (
            f"The model's files hold {listed(rounded)} in another type than the rest. To keep them exact, "
            "it is loaded in fp32, which takes more host memory."
        )
        base.notes.append(Note(severity="info", code="loaded-in-fp32", message=message))
        return base
    if method == "bitsandbytes":
        base.quantized, base.unquantized = unpack_checkpoint(model, widen=not as_stored)
    for settings in (model.config, model.config.get_text_config()):
        vars(settings).pop("quantization_config", None)
    return base


def empty_base(args: dict[str, Any], spec: ModelSpec, pretrained: Pretrained) -> Base:
    """Build the model from its config alone, with its parameters on the meta device."""
    from transformers import AutoConfig, GenerationConfig

    assert spec.head is not None
    if pretrained.folder is None:
        args = args | _head_args(spec, pretrained)
    else:  # the run's config has the classes, and lies in no subfolder
        args = {key: value for key, value in args.items() if key not in (*_LABEL_ARGS, "subfolder")}
    given = {key: args[key] for key in _CONSTRUCTOR_ARGS if key in args}
    args = {key: value for key, value in args.items() if key not in (*HUB_ARGS, "dtype", "gguf_file")}
    with pretrained.loading(f"{spec.task} model"), quietly(), meta_parameters():
        settings = AutoConfig.from_pretrained(pretrained.files, **args, **pretrained.options)
        packed = vars(settings).pop("quantization_config", None) or {}
        settings.name_or_path = pretrained.files if pretrained.trust_remote_code else pretrained.name
        model = _auto_class(spec.head, pretrained).from_config(
            settings, dtype=torch.float32, trust_remote_code=pretrained.trust_remote_code, **given
        )
        model.name_or_path = pretrained.name
        if pretrained.folder and pretrained.file("generation_config.json"):
            model.generation_config = GenerationConfig.from_pretrained(pretrained.folder)
    nf4 = packed.get("load_in_4bit") and packed.get("bnb_4bit_quant_type") == "nf4"
    return Base(model, quantized="nf4" if nf4 else "int8" if packed.get("load_in_8bit") else None)


def drop_outdated_settings(model: Any, spec: ModelSpec, args: dict[str, Any], base: Pretrained) -> list[str]:
    """Change the base's settings that training makes false. Returns those of `generate` that went."""
    settings = model.config
    if "pad_token_id" in spec.args:
        settings.get_text_config().pad_token_id = spec.args["pad_token_id"]
    if "id2label" in spec.args and "problem_type" not in args | spec.args:
        settings.problem_type = None
    if not spec.generates:
        return []
    vars(settings).pop("task_specific_params", None)
    generation = model.generation_config
    dropped = [name for name in _ANSWER_RULES if getattr(generation, name, None) is not None]
    for name in dropped:
        setattr(generation, name, None)
    if settings.is_encoder_decoder and generation.max_length and spec.max_length:
        generation.max_length = max(generation.max_length, spec.max_length)
    if shift := getattr(model, "prepare_decoder_input_ids_from_labels", None):
        with contextlib.suppress(InputError):  # a user who tokenizes may have no tokenizer
            if getattr(base.tokenizer, "tgt_lang", None):  # mBART starts from it, whatever its config says
                labels = torch.tensor([base.tokenizer(text_target="a")["input_ids"]])
                generation.decoder_start_token_id = int(shift(labels=labels)[0, 0])
    return dropped


@contextlib.contextmanager
def meta_parameters() -> Iterator[None]:
    """Unlike `torch.device("meta")`, this leaves buffers real, since forward passes branch on them."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> Any:
        if type(parameter) is not nn.Parameter or parameter.is_meta:
            return None
        return nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


@contextlib.contextmanager
def _spilling_experts() -> Iterator[None]:
    """Move a mixture's experts to mapped files as transformers stacks them, which it does in host memory."""

    def spill(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        is_loaded = parameter is not None and parameter.is_cpu and not is_mapped(parameter)
        if parameter is not None and is_loaded and name in stacked_weights(module):
            parameter.data = spilled(parameter)

    with nn.modules.module.register_module_parameter_registration_hook(spill):
        yield


def _head_args(spec: ModelSpec, pretrained: Pretrained) -> dict[str, Any]:
    """A multimodal model keeps its padding in its text config, where `drop_outdated_settings` puts it."""
    has_padding = hasattr(pretrained.config, "pad_token_id")
    return {key: value for key, value in spec.args.items() if key != "pad_token_id" or has_padding}


def _auto_class(head: Head, pretrained: Pretrained) -> Any:
    import transformers

    return getattr(transformers, pretrained.auto_class(head.auto_class))


def _quantization(pretrained: Pretrained, args: dict[str, Any]) -> dict[str, Any]:
    found = getattr(pretrained.config, "quantization_config", None) or args.get("quantization_config") or {}
    packed = found.get("load_in_4bit") or found.get("load_in_8bit")
    return {"quant_method": "bitsandbytes"} | found if packed else found


def _unpacking_args(method: str | None, pretrained: Pretrained, args: dict[str, Any]) -> dict[str, Any]:
    """Return what `from_pretrained` needs to give a quantized checkpoint's values on the CPU."""
    from transformers.quantizers import AutoQuantizationConfig

    if method is None:
        return {}
    settings = _quantization(pretrained, args)
    if method == "bitsandbytes":
        require("bitsandbytes", "bitsandbytes", f"{pretrained.name}, which was saved by bitsandbytes,")
        given = {"quantization_config": AutoQuantizationConfig.from_dict(settings)}
        return {"device_map": {"": "cpu"}} | (given if "quantization_config" in args else {})
    if method in _UNPACKED_BY_TRANSFORMERS:
        with pretrained.loading("quantization config"):
            return {"quantization_config": AutoQuantizationConfig.from_dict(settings | {"dequantize": True})}
    raise InputError(
        f"model.hf: {pretrained.name} is quantized with {method}, which mpt cannot train. Name the model "
        "that it was made from, and set model.quantize: nf4 to train in as little memory."
    )


def _fresh_notes(name: str, fresh: list[str], head: Head) -> list[Note]:
    if not fresh:
        return []
    only_head = head.new and len(fresh) <= 6
    message = f"{name} has no weights of the right shape for {listed(fresh)}. They start from random values."
    return [Note(severity="info" if only_head else "warning", code="fresh-weights", message=message)]
