"""The one loader: from a config, or from what a run keeps of its model, to a module on the CPU.

Every model is made in one order: the base, new tokens, any adapter, the weights, and marks for quantizing.
"""

import contextlib
import re
from typing import Any

from torch import Tensor, nn

from mpt.checkpoint.tensors import read_tensors
from mpt.config import Config, Lora, ModelConfig, Target
from mpt.config.globs import select
from mpt.config.sharding import allowed_modes
from mpt.config.targets import call_target
from mpt.data.batches import outline
from mpt.data.pretrained import Pretrained, read_origin
from mpt.data.seeding import seed_like_a_script
from mpt.devices.attention import let_flash_take_fp32
from mpt.errors import InputError
from mpt.models.base_files import BaseFiles
from mpt.models.builtin import build_builtin
from mpt.models.experts import stacked_weights
from mpt.models.hf import Base, drop_outdated_settings, empty_base, load_base, meta_parameters
from mpt.models.init_from import Start, find_starts, start_from, take_earlier_base
from mpt.models.lora import add_lora, is_transformers_model, language_modules, restore_lora
from mpt.models.migration import has_packed_base, without_packed
from mpt.models.mtp import MtpHead
from mpt.models.quantize import has_erasable_update, mark_layers, with_quantization
from mpt.models.spec import CAUSAL_LM, BuiltModel, ModelSpec
from mpt.models.tokens import is_untrained, plan_rows, reaches_tables, reset_token_layers, start_rows
from mpt.models.weights import fill_weights
from mpt.runs.folder import RunFolder

MERGED_FROM = "merged_from_quantized"  # in the config.json of a merged QLoRA: the kind of its base
_IDLE_ARGUMENTS = re.compile(r"drop|dtype|label|_implementation|use_cache")  # after training, that is


def build_from_spec(
    config: Config,
    spec: ModelSpec,
    pretrained: Pretrained | None,
    as_stored: bool = False,
    on_meta: bool = False,
) -> BuiltModel:
    """Build the model that training starts from. `on_meta` gives its structure, and reads no weights."""
    settings = config.model
    if pretrained is not None and not {"trust_remote_code", "revision"}.isdisjoint(settings.args):
        raise InputError(
            "model.args: revision and trust_remote_code are keys of `model` itself. Move them up."
        )
    under, adapter = find_starts(settings, pretrained)
    earlier = adapter or under
    args = (earlier.origin.get("args", {}) if earlier and pretrained else {}) | settings.args
    base = _base(config, spec, pretrained, args, as_stored, on_meta)
    built = BuiltModel(base.model, spec, notes=base.notes, adapter_only=bool(settings.lora or adapter))
    changed = False
    rows = _earlier_rows(base.model, pretrained, under, adapter) if pretrained else {}
    if pretrained and under and not rows and not on_meta:
        rows = _rows_in_file(base.model, pretrained, under)
    start_rows(base.model, rows)
    if under and not on_meta:
        built.notes += start_from(base.model, under, spec.class_names, as_stored)[0]
        changed = True
    tokens, stop_token, new_rows = _own_tokens(base.model, settings, spec, pretrained, rows, adapter)
    start_rows(base.model, new_rows)
    built.assets, dropped = _assets(base.model, spec, pretrained), []
    if pretrained is not None:
        dropped = drop_outdated_settings(base.model, spec, args, pretrained)
        built.assets += [MtpHead(pretrained, base.model, args)] if spec.generates else []
    if built.adapter_only:
        task_type, revision = spec.head and spec.head.peft_type, pretrained.revision if pretrained else None
        start = adapter.adapter_config if adapter else None
        loaded = [] if adapter or on_meta else [weight.data for weight in base.model.parameters()]
        with meta_parameters() if on_meta else contextlib.nullcontext():
            built.module = add_lora(
                base.model, settings.lora, task_type, base.fresh, revision, start, tokens, stop_token
            )
        kept = {weight.data_ptr() for weight in built.module.parameters()}
        changed |= any(weight.data_ptr() not in kept for weight in loaded)  # as PiSSA replaces them
        built.assets.append(built.module.active_peft_config)
    elif spec.head == CAUSAL_LM:  # text does not reach a vision tower
        text = {weight for module in language_modules(base.model) for weight in module.parameters()}
        for weight in set(base.model.parameters()) - text:
            weight.requires_grad = False
    if adapter and not on_meta:
        for notes, moved in (
            take_earlier_base(built.module, adapter, pretrained, as_stored, list(map(int, new_rows))),
            start_from(built.module, adapter, spec.class_names, as_stored, list(map(int, new_rows))),
        ):
            built.notes += notes
            changed |= moved
    _freeze(built.module, settings.freeze)
    if built.adapter_only:
        built.origin = {"lora": _adapter_summary(built.module)}
    if pretrained is None:
        return built
    quantize = _quantization(settings, base, adapter, built.adapter_only)
    built.origin = {
        "hf": pretrained.name,
        "revision": pretrained.revision,
        "adapter": pretrained.adapter and {"revision": pretrained.adapter.revision},
        "task": spec.task,
        "lora": built.origin.get("lora"),
        "quantize": quantize,
        "quantized_experts": bool(quantize) and _quantizes_experts(settings, base, adapter),
        "unquantized": base.unquantized or (adapter.origin.get("unquantized", []) if adapter else []),
        "quantized_files": base.quantized is not None,
        "base_changed": changed and built.adapter_only,
        "new_tokens": list(dict.fromkeys([*pretrained.added, *settings.new_tokens])),
        "token_rows": rows | new_rows,
        "args": meaningful_args(args, base.model),
        "dropped_settings": dropped,
        "adapter_only": built.adapter_only,
        "trust_remote_code": pretrained.trust_remote_code,
    }
    # An adapter that is frozen is not on the hub.
    built.pinned = built.adapter_only and bool(pretrained.revision) and not changed and not settings.freeze
    return _finish(built, config)


def build_from_run(
    config: Config,
    spec: ModelSpec,
    pretrained: Pretrained | None,
    run: RunFolder,
    weights: dict[str, Tensor] | None,
    as_stored: bool = False,
    on_meta: bool = False,
) -> BuiltModel:
    """Build the model that a run describes, with its frozen weights and `weights`.

    Only an adapter on a model from the hub needs its base. A model of the user's own may go without
    `weights`, and is then left as its code made it. `on_meta`, without `weights`, gives the structure alone.
    """
    settings, origin = config.model, read_origin(run)
    adapted, args = run.adapter_config.is_file(), origin.get("args", {}) | settings.args
    pinned = adapted and pretrained is not None and not run.frozen.is_file()
    if pinned and origin.get("base_changed"):
        raise InputError(
            f"{run.frozen} holds this run's frozen weights, and is missing. Restore it from a copy."
        )
    packed = has_packed_base(run)
    needs_base = pinned or packed
    on_meta = on_meta or not needs_base
    base = _base(config, spec, pretrained, args, as_stored, on_meta)
    if packed:
        origin |= {"quantize": base.quantized, "unquantized": base.unquantized, "quantized_files": True}
    built = BuiltModel(base.model, spec, origin, pinned, adapted)
    if pretrained is not None:
        drop_outdated_settings(base.model, spec, args, pretrained)
    if pinned:
        start_rows(base.model, origin.get("token_rows", {}))
    if adapted:
        with meta_parameters() if pretrained and on_meta else contextlib.nullcontext():
            built.module = restore_lora(base.model, settings.lora, run.adapter_config, origin.get("revision"))
    if weights is not None:
        frozen = read_tensors(run.frozen) if run.frozen.is_file() else {}
        if needs_base and not adapted:
            built.module.requires_grad_(False)  # so that the base's weights are not missed
        fill_weights(built.module, without_packed(run, frozen | weights), not needs_base, as_stored)
        if pretrained is not None and not adapted:
            for name, weight in built.module.named_parameters():
                weight.requires_grad = name not in frozen
    _freeze(built.module, settings.freeze)
    return _finish(built, config) if pretrained else built


def rebuild_start(
    config: Config,
    spec: ModelSpec,
    pretrained: Pretrained,
    run: RunFolder,
    weights: dict[str, Tensor],
    as_stored: bool = False,
) -> BuiltModel:
    """Build the model that a run of `model.hf` started from. `weights` are any that the run has saved."""
    if (start := find_starts(config.model, pretrained)[1]) is None:
        return build_from_spec(config, spec, pretrained, as_stored)
    built = build_from_run(config, spec, pretrained, run, weights, as_stored)
    for name, weight in built.module.named_parameters():
        if ".lora_B." in name:
            weight.data = weight.new_zeros(weight.shape)
    reset_token_layers(built.module)
    start_from(built.module, start, spec.class_names, as_stored)
    return built


def refuse_merged_qlora(config: Config, built: BuiltModel, pretrained: Pretrained | None) -> None:
    """Raise if a new run would quantize a merge that has no mark, such as another tool's."""
    if not config.model.quantize or built.origin.get("quantized_files"):
        return
    adapter = find_starts(config.model, pretrained)[1]
    if not (adapter and adapter.origin.get("quantize")) and has_erasable_update(built.module):
        raise _erasure(config.model)


def meaningful_args(args: dict[str, Any], model: Any) -> dict[str, Any]:
    """Return those of `model.args` that set the model's config, and so change what it computes."""
    return {
        key: value
        for key, value in args.items()
        if key in vars(model.config) and not _IDLE_ARGUMENTS.search(key)
    }


def _base(
    config: Config,
    spec: ModelSpec,
    pretrained: Pretrained | None,
    args: dict[str, Any],
    as_stored: bool,
    on_meta: bool,
) -> Base:
    seed_like_a_script(config.seed)
    if pretrained is not None:
        return empty_base(args, spec, pretrained) if on_meta else load_base(args, spec, pretrained, as_stored)
    if config.model.target is None:
        return Base(build_builtin(config, spec.args))
    module = call_target(Target(target=config.model.target, args=config.model.args), "model")
    _refuse_unsupported(module)
    return Base(module)


def _finish(built: BuiltModel, config: Config) -> BuiltModel:
    let_flash_take_fp32(built.module)
    _refuse_unsupported(built.module.train())
    if kind := built.origin.get("quantize"):
        kept, experts = built.origin.get("unquantized", ()), built.origin.get("quantized_experts", False)
        mark_layers(built.module, kind, config.precision.fp32_modules, kept, experts)
        if not allowed_modes(with_quantization(config, built.module)):
            raise InputError(
                f"the model that this run starts from is in {kind}, and quantized weights cannot be cut into "
                "shards. Leave distributed.sharding and distributed.offload at auto."
            )
    return built


def _quantization(settings: ModelConfig, base: Base, adapter: Start | None, adapted: bool) -> str | None:
    """Return how the frozen weights are quantized: as the config says, or as they were before."""
    merged = getattr(base.model.config, MERGED_FROM, None)
    if not adapted:
        vars(base.model.config).pop(MERGED_FROM, None)
        if settings.quantize:
            raise InputError("model.quantize needs model.lora, since quantized weights cannot be trained.")
        return None
    before = (adapter.origin.get("quantize") if adapter else None) or base.quantized
    if settings.quantize and before not in (None, settings.quantize):
        raise InputError(
            f"model.quantize is {settings.quantize}, but the model that the run starts from is in {before}. "
            "Remove the key."
        )
    if merged and merged == settings.quantize and not before:
        raise _erasure(settings)
    return settings.quantize or before


def _erasure(settings: ModelConfig) -> InputError:
    return InputError(
        f"model.hf: {settings.hf} is an adapter merged into a base in {settings.quantize}. Quantizing it "
        "again would round most weights back to the base's, and erase that training. Name the original base "
        "in model.hf and the earlier run or its adapter in model.init_from, or remove model.quantize."
    )


def _quantizes_experts(settings: ModelConfig, base: Base, adapter: Start | None) -> bool:
    """Return whether there are experts to quantize: as the config says, or as they were before."""
    if not any(map(stacked_weights, base.model.modules())):
        return False
    if settings.quantize_experts is not None:
        return settings.quantize_experts
    if adapter and adapter.origin.get("quantize"):
        return adapter.origin.get("quantized_experts", False)
    return settings.quantize is not None  # a checkpoint of bitsandbytes has them whole


def _earlier_rows(
    model: Any, pretrained: Pretrained, under: Start | None, adapter: Start | None
) -> dict[str, list[int]]:
    """Return the rows of the tokens that the weights to start from have added to the base."""
    starts = [each for each in (under, adapter) if each]
    rows = {index: each for start in starts for index, each in start.origin.get("token_rows", {}).items()}
    inherited = [token for token, is_own in pretrained.added.items() if not is_own]
    needed = adapter.rows_needed(pretrained) if adapter and pretrained.adapter else 0
    if inherited or needed:
        tokenizer = pretrained.tokenizer
        rows = plan_rows(model, tokenizer, tokenizer.convert_tokens_to_ids(inherited), needed) | rows
    return rows


def _rows_in_file(model: Any, pretrained: Pretrained, under: Start) -> dict[str, list[int]]:
    """A file of weights does not say which tokens it has added, so `model.new_tokens` must."""
    if under.run is not None or not (size := under.grown_size(model)):
        return {}
    ids = pretrained.tokenizer.convert_tokens_to_ids(list(pretrained.added))
    if size - 1 not in ids:
        raise InputError(
            f"model.init_from: {under.path} has rows for {size:,} tokens, more than {pretrained.name} has. "
            "List the added ones in model.new_tokens, in their order, or name the run that trained them."
        )
    return plan_rows(model, pretrained.tokenizer, [each for each in ids if each < size])


def _own_tokens(
    model: Any,
    settings: ModelConfig,
    spec: ModelSpec,
    pretrained: Pretrained | None,
    earlier: dict[str, list[int]],
    adapter: Start | None,
) -> tuple[list[int], int | None, dict[str, list[int]]]:
    """Return the ids of `model.new_tokens`, that of a stop token to teach, and the rows that start anew."""
    lora, teaches_stop = settings.lora or Lora(), False
    if (settings.lora or adapter) and spec.new_stop_token and lora.train_stop_token:
        teaches_stop = not reaches_tables(model, [*lora.targets, *lora.modules_to_save])
    if pretrained is None or not (settings.new_tokens or teaches_stop):
        return [], None, {}
    tokenizer, size = pretrained.tokenizer, len(model.get_input_embeddings().weight)
    tokens = tokenizer.convert_tokens_to_ids(settings.new_tokens)
    stop_token = tokenizer.convert_tokens_to_ids(spec.new_stop_token) if teaches_stop else None
    added = tokenizer.convert_tokens_to_ids(list(pretrained.added))
    # An adapter has learnt to work with the rows that it had, whatever they were.
    new = [
        each
        for each in {*tokens, stop_token}
        if each is not None and str(each) not in earlier
        if each in added or each >= size or (adapter is None and is_untrained(model, each))
    ]
    return tokens, stop_token, plan_rows(model, tokenizer, new)


def _adapter_summary(module: Any) -> dict[str, Any]:
    settings = module.active_peft_config
    targets = settings.target_modules
    return {
        "rank": settings.r,
        "alpha": settings.lora_alpha,
        "dropout": settings.lora_dropout,
        "targets": sorted({name.rpartition(".")[2] for name in module.targeted_module_names or targets}),
        "modules_to_save": sorted(settings.modules_to_save or ()),
    }


def _assets(model: Any, spec: ModelSpec, pretrained: Pretrained | None) -> list[Any]:
    """Return the parts of a transformers model, other than its weights, that a run saves."""
    if pretrained is None and not is_transformers_model(model):
        return []
    assets = [model.config, model.generation_config] if model.can_generate() else [model.config]
    reads_bytes = pretrained is None and spec.max_length is not None
    if pretrained is None and model.name_or_path:
        pretrained = Pretrained(model.name_or_path, getattr(model.config, "_commit_hash", None), False)
    if pretrained is not None:
        # An image classifier's task saves the image processor, which this file would overrule.
        images = spec.head is not None and spec.head.auto_class == "AutoModelForImageClassification"
        assets.insert(0, BaseFiles(pretrained, ("processor_config.json",) if images else ()))
        try:
            assets.append(pretrained.tokenizer)
        except InputError:  # an image model has none
            return assets
        if reads_bytes:
            raise InputError(
                f"model.target would get text as bytes, and {pretrained.name} has learnt the tokens of its "
                "own tokenizer. Name the model in model.hf, or tokenize in a Dataset of your own."
            )
    return assets


def _refuse_unsupported(module: Any) -> None:
    if not isinstance(module, nn.Module):
        raise InputError(f"model: the target must return an nn.Module, but it returned {outline(module)}.")
    for name, child in module.named_modules():
        if isinstance(child, nn.SyncBatchNorm):
            raise InputError(
                f'model: "{name}" is a SyncBatchNorm, which needs every worker in every pass, and mpt\'s '
                "workers take different numbers of passes. Use BatchNorm or GroupNorm."
            )
        if isinstance(child, nn.DataParallel | nn.parallel.DistributedDataParallel):
            raise InputError(
                f"model: return the module without {type(child).__name__}. mpt spreads the work."
            )
    for name, parameter in module.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise InputError(f'model: "{name}" has no shape yet. Call the model once before you return it.')


def _freeze(module: nn.Module, globs: list[str]) -> None:
    parameters = dict(module.named_parameters(remove_duplicate=False))
    for name in select(globs, parameters, "model.freeze"):
        parameters[name].requires_grad = False
    if not any(parameter.requires_grad for parameter in parameters.values()):
        reason = "every parameter is frozen" if parameters else "it has no parameters"
        raise InputError(f"model: there is nothing to train: {reason}.")
