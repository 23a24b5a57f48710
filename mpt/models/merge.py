"""Folds a LoRA adapter into its base model."""

import collections
import warnings
from typing import Any

from torch import nn

from mpt.errors import InputError
from mpt.models.lora import is_transformers_model


def merge_adapter(model: Any) -> Any:
    """A plain model that computes what the adapted one does.

    An adapter on one use of a tied weight, such as lm_head, must not reach the others. It is untied first.
    """
    uses = collections.Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    adapted = [module.get_base_layer() for module in model.modules() if hasattr(module, "get_base_layer")]
    shared = [layer for layer in adapted if uses[id(getattr(layer, "weight", None))] > 1]
    for layer in shared:
        layer.weight = nn.Parameter(layer.weight.detach().clone(), requires_grad=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*tie_word_embeddings")  # peft advises what is done here
        merged = model.merge_and_unload()
    if shared and not is_transformers_model(merged):
        raise InputError(
            "this adapter changes one use of a tied weight, which the model's own state_dict cannot hold. "
            "Export the adapter, without --merge."
        )
    if shared:
        _untie(merged)
    return merged


def _untie(model: Any) -> None:
    """Keep `from_pretrained` from tying the weights again."""
    if model.config.is_encoder_decoder:
        raise InputError(
            "this adapter changes one use of a tied weight, such as lm_head, and a merged encoder-decoder "
            "cannot hold that. Export the adapter, without --merge."
        )
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = False
    model.all_tied_weights_keys = {}
