"""Loading a Hugging Face model in the types that its files hold. Its config.json may name another."""

import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mpt.checkpoint.tensors import read_tensors
from mpt.data.pretrained import Pretrained
from mpt.models.mapped import is_mapped
from mpt.precision.emulation import HALVES, widen

_FILE_ARGS = {"subfolder", "variant", "use_safetensors", "gguf_file"}


def weight_files(pretrained: Pretrained, args: Collection[str]) -> list[Path]:
    """Return the model's safetensors files, which are downloaded, with a progress bar, if need be.

    There are none where `args` of `from_pretrained` choose other files.
    """
    if not _FILE_ARGS.isdisjoint(args):
        return []
    names = ["model.safetensors"]
    if not pretrained.file(names[0]) and (index := pretrained.read_json(f"{names[0]}.index.json")):
        names = sorted(set(index["weight_map"].values()))
    return [file for file in map(pretrained.file, names) if file]


class StoredWeights:
    """The floating-point tensors of a model's safetensors files, mapped and not read."""

    def __init__(self, files: list[Path]) -> None:
        self._tensors: dict[str, Tensor] = {
            name: tensor
            for file in files
            for name, tensor in read_tensors(file).items()
            if tensor.dtype in (torch.float32, torch.float16, torch.bfloat16)
        }
        sizes = Counter[torch.dtype]()
        for tensor in self._tensors.values():
            sizes[tensor.dtype] += tensor.numel()
        # That of most weights. Without such files, transformers goes by config.json.
        self.dtype: torch.dtype | str = max(sizes, key=sizes.__getitem__, default="auto")

    def undo_rounding(self, model: Any, unused: Collection[str]) -> list[str]:
        """Give back their precision to the few tensors that the files hold in a type other than `dtype`.

        Returns those that transformers has renamed or stacked, which stay rounded.
        """
        own, prefix, rounded = model.state_dict(keep_vars=True), f"{model.base_model_prefix}.", []
        ignored = ["inv_freq$", *(model._keys_to_ignore_on_load_unexpected or ())]
        for name, stored in self._tensors.items():
            if self.dtype in (stored.dtype, torch.float32) or name in unused:
                continue
            found = [own[key] for key in (name, prefix + name, name.removeprefix(prefix)) if key in own]
            if found and found[0].shape == stored.shape:
                found[0].data = stored.to(torch.float32, copy=True)
            elif not found and not any(re.search(pattern, name) for pattern in ignored):
                rounded.append(name)
        return rounded


def initialize_in_fp32(model: Any, generator_state: Tensor) -> None:
    """Make anew what is in no file, such as a new head or Gemma's embedding scale, as an fp32 load would.

    `generator_state` is torch's from before the load. transformers marks the tensors that it has loaded.
    """
    made = [t for t in (*model.parameters(), *model.buffers()) if not getattr(t, "_is_hf_initialized", False)]
    if not any(tensor.dtype in HALVES for tensor in made) or any(map(is_mapped, made)):
        return
    for tensor in made:
        tensor.data = widen(tensor.data)
    for module in model.modules():
        module._is_hf_initialized = False
    torch.set_rng_state(generator_state)
    model.initialize_weights()
