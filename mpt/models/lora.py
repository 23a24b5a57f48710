"""Low-rank adapters, through peft."""

import warnings
from typing import Any

from mpt.config import Lora
from mpt.config.globs import select
from mpt.errors import InputError


def add_lora(model: Any, lora: Lora, task_type: str, fresh: list[str], revision: str | None) -> Any:
    """`fresh` names the weights that the pretrained model lacked. They train with the adapter."""
    import peft
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as USUAL_TARGETS

    names = [name for name, _ in model.named_modules()]
    # As in peft, a bare name such as q_proj means every module of that name.
    globs = [target if target in names or "*" in target else f"*.{target}" for target in lora.targets]
    targets: list[str] | str = USUAL_TARGETS.get(model.config.model_type, "all-linear")
    if lora.targets:
        targets = (
            "all-linear" if lora.targets == ["all-linear"] else select(globs, names, "model.lora.targets")
        )
    settings = peft.LoraConfig(
        task_type=task_type,
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=targets,
        modules_to_save=sorted({name.rpartition(".")[0] for name in fresh}) or None,
    )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects it for each layer
            return peft.get_peft_model(model, settings, revision=revision)
    except ValueError as error:
        raise InputError(f"model.lora: {error}") from None
