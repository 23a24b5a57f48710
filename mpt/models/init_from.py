"""Starting from saved weights: a file, an earlier run or a peft adapter."""

import contextlib
import copy
import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mpt.checkpoint.tensors import read_tensors
from mpt.checkpoint.weights import load_weights
from mpt.config import ModelConfig
from mpt.data.pretrained import ADAPTER_CONFIG, Pretrained, quietly, read_origin, run_of
from mpt.errors import InputError
from mpt.models.base_files import BASE_SETTINGS, CLASS_NAMES
from mpt.models.lora import is_transformers_model
from mpt.models.mapped import releasing_files
from mpt.models.migration import without_packed
from mpt.models.spec import ModelSpec
from mpt.models.tokens import table_weights
from mpt.runs.events import Note
from mpt.runs.folder import RunFolder
from mpt.runs.units import listed

WRAPPER_PREFIXES = ("module.", "_orig_mod.")  # left by DistributedDataParallel and torch.compile
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_TOKEN_ROWS = ".trainable_tokens_delta."  # in the name of the rows that an adapter trains
_TABLE = ".token_adapter.base_layer"  # and in that of the table that they belong to
_ADAPTER_NAME = re.compile(r"(\.modules_to_save)?\.default(?=\.|$)")  # which peft's files leave out


@dataclass(frozen=True)
class Start:
    """Weights to start from, with what is known of their meaning."""

    key: str  # that names them in the config
    path: Path
    run: RunFolder | None = None
    peft: Pretrained | None = None  # the folder or repository of an adapter that peft saved

    @cached_property
    def origin(self) -> dict[str, Any]:
        if self.peft is not None:
            return self.peft.read_json(BASE_SETTINGS) or {}
        return read_origin(self.run) if self.run else {}

    @cached_property
    def adapter_config(self) -> Path | None:
        if self.peft is not None:
            return self.peft.file(ADAPTER_CONFIG)
        return self.run.adapter_config if self.run and self.run.adapter_config.is_file() else None

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        if self.peft is None:
            return without_packed(self.run, load_weights(self.path))
        file = (
            self.path
            if self.path.is_file()
            else next(filter(None, map(self.peft.file, _ADAPTER_FILES)), None)
        )
        if file is None:
            raise InputError(f"{self.key}: {self.path} has no {_ADAPTER_FILES[0]}.")
        return torch.load(file, "cpu", weights_only=True) if file.suffix == ".bin" else read_tensors(file)

    @property
    def is_adapter(self) -> bool:
        return self.adapter_config is not None or any(".lora_" in name for name in self.weights)

    def rows_needed(self, pretrained: Pretrained) -> int:
        """Return the size of the vocabulary that a peft adapter has rows for, or 0 if it has none."""
        assert self.peft is not None
        if not self.peft.file("tokenizer_config.json"):
            return 0
        ids = self.peft.read_json(ADAPTER_CONFIG).get("trainable_token_indices") or []
        ids = [each for some in ids.values() for each in some] if isinstance(ids, dict) else ids
        words = len(pretrained.tokenizer) - sum(pretrained.added.values())
        tables = [len(t) for t in self.weights.values() if t.ndim == 2 and words <= len(t) < 1.1 * words]
        return max([each + 1 for each in ids] + tables, default=0)

    def grown_size(self, model: Any) -> int:
        """Return how many rows its embedding has, or 0 unless that is more than the model's."""
        with contextlib.suppress(NotImplementedError, AttributeError):  # an image model has no such table
            table = model.get_input_embeddings().weight
            name = next(name for name, weight in model.named_parameters() if weight is table)
            saved = self.weights.get(name, table)
            if table.ndim == 2 and saved.shape[1:] == table.shape[1:] and len(saved) > len(table):
                return len(saved)
        return 0

    @property
    def class_names(self) -> list[str] | None:
        if self.peft is not None:
            return self.peft.read_json(CLASS_NAMES)
        if self.run is not None:
            return spec.class_names if (spec := ModelSpec.read(self.run)) else None
        config = self.path.with_name("config.json")  # of an exported classifier
        names = json.loads(config.read_bytes()).get("id2label") if config.is_file() else None
        return names and [names[index] for index in sorted(names, key=int)]


def find_starts(settings: ModelConfig, pretrained: Pretrained | None) -> tuple[Start | None, Start | None]:
    """Return the weights that replace the base's own, and the adapter to go on training."""
    adapter = None
    if pretrained is not None and pretrained.adapter is not None:
        adapter = Start("model.hf", Path(pretrained.adapter.name), peft=pretrained.adapter)
    if (path := settings.init_from) is None:
        return None, adapter
    if not path.exists():
        raise InputError(f"model.init_from: there is no {path}.")
    folder = path.parent if path.name in _ADAPTER_FILES else path
    peft = Pretrained(str(folder), None, False) if (folder / ADAPTER_CONFIG).is_file() else None
    start = Start("model.init_from", path, None if peft else run_of(path), peft)
    if not start.is_adapter:
        return start, adapter
    if start.adapter_config is None and settings.lora is None:
        raise InputError(
            f"model.init_from: {path} holds an adapter without its settings. Name the adapter's folder or "
            "its run, or repeat its settings under model.lora."
        )
    return None, start


def start_from(
    module: nn.Module,
    start: Start,
    class_names: list[str] | None,
    as_stored: bool = False,
    new_rows: Collection[int] = (),
) -> tuple[list[Note], bool]:
    """Load what fits by name and shape, so that a new head is allowed, and say what did not fit.

    Also returns whether a frozen weight has changed. `as_stored` says that the module may be in a half
    type, which must not round what is loaded. `new_rows` are the ids of tokens that `start` does not know.
    """
    own = module.state_dict(keep_vars=True)
    saved = _with_new_rows(module, _by_own_names(module, start, own), own, new_rows)
    notes = _follow_classes(module, saved, start, class_names)
    fitting = {name: t for name, t in saved.items() if name in own and own[name].shape == t.shape}
    if not fitting:
        raise InputError(
            f"{start.key}: nothing in {start.path} fits the model by name and shape. "
            f"It has {listed(list(saved))}; the model has {listed(list(own))}."
        )
    if start.is_adapter and (lost := [n for n in saved if n not in fitting and not _is_head(n, own)]):
        raise InputError(
            f"{start.key}: the adapter in {start.path} does not fit this model, which has no place of the "
            f"right shape for {listed(lost)}. Name the base and the settings that it was trained with."
        )
    frozen = {name for name in fitting if isinstance(own[name], nn.Parameter) and not own[name].requires_grad}
    same = {name for name in frozen if torch.equal(own[name].float(), fitting[name].float())}
    _copy(module, own, {name: t for name, t in fitting.items() if name not in same}, as_stored)
    loaded = {id(own[name]) for name in fitting}  # a tied weight may be saved under any one of its names
    fresh = [n for n, t in own.items() if id(t) not in loaded and (t.requires_grad or not start.is_adapter)]
    remarks = {
        "have another shape, and start fresh": [name for name in fresh if name in saved],
        "are missing, and start fresh": [n for n in fresh if n not in saved and _TOKEN_ROWS not in n],
        "have no place in the model": [name for name in saved if name not in own],
    }
    for remark, names in remarks.items():
        if names:
            message = f"{start.key}: these tensors of {start.path.name} {remark}: {listed(names)}."
            notes.append(Note(severity="warning", code="init-from", message=message))
    return notes, frozen != same


def take_earlier_base(
    module: nn.Module, start: Start, pretrained: Pretrained | None, as_stored: bool, new_rows: Collection[int]
) -> tuple[list[Note], bool]:
    """Give an adapter the frozen weights that its run kept. Also returns whether any has changed."""
    earlier = start.origin.get("hf") or ((start.peft and start.peft.read_json(ADAPTER_CONFIG)) or {}).get(
        "base_model_name_or_path"
    )
    is_other = pretrained is not None and earlier not in (None, "", pretrained.name)
    if start.run is None or not start.run.frozen.is_file():
        message = (
            f"{start.key}: this adapter was trained on {earlier}, and model.hf names another model. "
            "That is right only if it is a copy."
        )
        return [Note(severity="warning", code="init-from", message=message)] if is_other else [], False
    own = module.state_dict(keep_vars=True)
    saved = _with_new_rows(module, without_packed(start.run, read_tensors(start.run.frozen)), own, new_rows)
    with releasing_files([*own.values(), *saved.values()]):
        unlike = {
            name: tensor
            for name, tensor in saved.items()
            if name in own and ".original_module." not in name and own[name].shape == tensor.shape
            if not torch.equal(own[name].float(), tensor.float())
        }
    base = [name for name in unlike if ".lora_" not in name and ".modules_to_save." not in name]
    if base and is_other and not start.origin.get("base_changed"):
        raise InputError(
            f"{start.key}: {start.path} trained its adapter on {earlier}, and model.hf has other weights, "
            f"such as {base[0]}. Name that base in model.hf."
        )
    _copy(module, own, unlike, as_stored)
    return [], bool(base)


def _with_new_rows(
    module: Any, saved: dict[str, Tensor], own: dict[str, Tensor], new_rows: Collection[int]
) -> dict[str, Tensor]:
    """Fit saved weights to a model that has gained tokens since. Their rows keep the model's values."""
    names = {name.replace(_TABLE, ""): name for name in own}
    saved = {names.get(name, name): tensor for name, tensor in saved.items()}
    tables = table_weights(module) if new_rows else set()
    for name, tensor in saved.items():
        if name in own and (own[name] in tables or _TOKEN_ROWS in name):
            now, rows = own[name].detach(), [] if _TOKEN_ROWS in name else list(new_rows)
            if now.shape[1:] == tensor.shape[1:] and len(now) >= len(tensor):
                saved[name] = torch.cat([tensor, now[len(tensor) :]])
                saved[name][rows] = now[rows].to(saved[name])
    return saved


def _copy(module: nn.Module, own: dict[str, Tensor], weights: dict[str, Tensor], as_stored: bool) -> None:
    for tensor in (own[name] for name in weights if as_stored and own[name].is_floating_point()):
        tensor.data = torch.empty_like(tensor, dtype=torch.float32)
    with releasing_files(weights.values()):
        module.load_state_dict(weights, strict=False)


def _by_own_names(module: Any, start: Start, own: dict[str, Tensor]) -> dict[str, Tensor]:
    if start.peft is None:
        saved = {_unwrapped(name, own): tensor for name, tensor in start.weights.items()}
        # A head may be trained as one module or as its parts.
        heads = {_ADAPTER_NAME.sub("", name): name for name in own if ".modules_to_save." in name}
        moved = {n: heads.get(_ADAPTER_NAME.sub("", n), n) for n in saved if ".modules_to_save." in n}
        saved = {moved.get(name, name): tensor for name, tensor in saved.items()}
        is_published = start.run is None and is_transformers_model(module) and not saved.keys() <= own.keys()
        return _as_loaded(module, saved, own) if is_published else saved
    from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers

    names = {_ADAPTER_NAME.sub("", name): name for name in own}
    names |= {name.removesuffix(".weight"): names[name] for name in names if "lora_magnitude_vector" in name}
    names |= {name.replace(".base_layer", ""): names[name] for name in names if ".lora_" not in name}
    # Some adapters of a multimodal model were trained on its language model alone.
    names = {name.replace(".language_model.", ".", 1): each for name, each in names.items()} | names
    # transformers 5 has renamed some weights, and stacked those of a mixture's experts.
    saved = convert_peft_adapter_state_dict_for_transformers(
        module, module.active_peft_config, dict(start.weights)
    )
    return {names.get(name, name): tensor for name, tensor in saved.items()}


def _as_loaded(model: Any, saved: dict[str, Tensor], own: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename and stack a checkpoint's tensors as transformers does, by having it load them."""
    dtypes = {tensor.dtype for tensor in saved.values() if tensor.is_floating_point()}
    with quietly(), torch.random.fork_rng([]):
        loaded, report = type(model).from_pretrained(
            None,
            config=copy.deepcopy(model.config),
            state_dict=dict(saved),
            dtype=dtypes.pop() if len(dtypes) == 1 else torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    fresh = {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}
    converted = {name: tensor for name, tensor in loaded.state_dict().items() if name not in fresh}
    kept = {name: t for name, t in saved.items() if name in own or name in report["unexpected_keys"]}
    return converted | kept if converted else saved


def _unwrapped(name: str, own: dict[str, Tensor]) -> str:
    while name not in own and name.startswith(WRAPPER_PREFIXES):
        name = name.partition(".")[2]
    return name


def _is_head(name: str, own: dict[str, Tensor]) -> bool:
    """Whether an adapter's tensor belongs to a head, which another task may lack or size otherwise."""
    return ".lora_" not in name and (name not in own or ".modules_to_save." in name)


def _follow_classes(
    module: nn.Module, saved: dict[str, Tensor], start: Start, names: list[str] | None
) -> list[Note]:
    """Move each row of the saved head to the place that its class has now. A new class gets a fresh row."""
    if not names or not (earlier := start.class_names) or earlier == names:
        return []
    heads = [
        n for n, m in module.named_modules() if isinstance(m, nn.Linear) and m.out_features == len(names)
    ]
    heads = [name for name in heads if ".lora_" not in name]
    if not heads:
        return []
    now = [index for index, name in enumerate(names) if name in earlier]
    for name, own in module.get_submodule(heads[-1]).named_parameters(heads[-1], recurse=False):
        if name in saved and saved[name].shape == (len(earlier), *own.shape[1:]):
            rows = own.detach().to(torch.float32, copy=True)
            rows[now] = saved[name][[earlier.index(names[index]) for index in now]].float()
            saved[name] = rows
    new = [name for name in names if name not in earlier]
    message = f"{start.key}: {start.path.name} has other classes. Each class keeps what was learnt for it"
    message += f", and these start fresh: {listed(new)}." if new else "."
    return [Note(severity="info", code="init-from", message=message)]
