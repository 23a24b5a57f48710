"""The `model` section."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from mpt.config.arguments import Arguments
from mpt.config.section import Conflict, Section
from mpt.config.targets import TargetName, is_target
from mpt.config.values import BelowOne, Count, Folded, Globs, Positive, Text

TaskName = Literal[
    "auto",
    "causal-lm",
    "classification",
    "regression",
    "multi-label",
    "token-classification",
    "seq2seq",
    "vision-language",
    "image-classification",
    "dpo",
    "embedding",
]
HF_ONLY = ("dpo", "quantize", "task", "revision", "trust_remote_code", "new_tokens")
_OWN_KEYS = {  # for arguments of peft's LoraConfig
    "r": "model.lora.rank",
    "lora_alpha": "model.lora.alpha",
    "lora_dropout": "model.lora.dropout",
    "target_modules": "model.lora.targets",
    "modules_to_save": "model.lora.modules_to_save",
    "trainable_token_indices": "model.new_tokens",
    "task_type": "model.task",
    "revision": "model.revision",
    "base_model_name_or_path": "model.hf",
}


def name_or_target(given: Any) -> Any:
    """`model: cnn` and `model: net.py:Net` are short for a mapping of one key."""
    if isinstance(given, str):
        return {"target" if is_target(given) or given.endswith(".py") else "name": given}
    return given


class Lora(Section):
    rank: Count | None = Field(
        None, description="The rank of each adapter: 8, or that of the adapter that the run starts from."
    )
    alpha: Positive | None = Field(
        None, description="An adapter's output is scaled by `alpha / rank`. 16, or the starting adapter's."
    )
    dropout: BelowOne | None = Field(
        None, description="Dropout on an adapter's input: 0, or the starting adapter's."
    )
    targets: Globs = Field(
        default_factory=list,
        description="Module names or globs, or `all-linear`. Empty takes peft's usual ones.",
    )
    modules_to_save: Globs = Field(
        default_factory=list, description="Modules that train in full beside the adapter, such as a new head."
    )
    train_stop_token: bool = Field(
        True, description="Also train the rows of a chat's stop token at which the base does not stop."
    )
    args: Arguments = Field(
        default_factory=dict, description="Further arguments for peft's `LoraConfig`, such as `use_rslora`."
    )

    def _conflicts(self) -> Iterator[Conflict]:
        for name in (each for each in self.args if each in _OWN_KEYS):
            yield "args", f"cannot hold {name}; set {_OWN_KEYS[name]}"


class Dpo(Section):
    beta: Positive = Field(0.1, description="The larger, the closer the model stays to its reference.")


class ModelConfig(Section):
    target: TargetName | None = Field(None, description="A callable that returns an `nn.Module`.")
    name: Annotated[Literal["mlp", "cnn", "gpt"], Folded] | None = Field(
        None, description="A built-in model, which sizes itself to the data."
    )
    hf: Text | None = Field(
        None, description="A Hugging Face model or a peft adapter: a hub name or a folder."
    )
    args: Arguments = Field(
        default_factory=dict, description="Keyword arguments for the model, or for `from_pretrained`."
    )
    init_from: Path | None = Field(
        None, description="A safetensors file, an earlier run or a peft adapter to start from."
    )
    freeze: Globs = Field(default_factory=list, description="Globs over the parameters not to train.")
    lora: Lora | None = Field(None, description="With `hf` or `target`: train low-rank adapters only.")
    quantize: Annotated[Literal["nf4", "int8"], Folded] | None = Field(
        None,
        description="With `lora`: store the frozen weights in 4 or 8 bits (QLoRA), through bitsandbytes.",
    )
    quantize_experts: bool | None = Field(
        None, description="Whether `quantize` takes a mixture's experts. Yes, or as the start has them."
    )
    new_tokens: list[Text] = Field(
        default_factory=list,
        description="With `hf`: special tokens to add. Under LoRA their rows train, and no others.",
    )
    task: Annotated[TaskName, Folded] = Field("auto", description="With `hf`: what to train the model for.")
    dpo: Dpo | None = Field(None, description="With `hf` and records of preferences: the settings of DPO.")
    revision: Text | None = Field(None, description="With `hf`: a branch, tag or commit on the hub.")
    trust_remote_code: bool = Field(False, description="With `hf`: run Python code that the model ships.")

    @classmethod
    def _expand(cls, given: Any) -> Any:
        return name_or_target(given)

    def _conflicts(self) -> Iterator[Conflict]:
        chosen = [key for key in ("target", "name", "hf") if getattr(self, key) is not None]
        if not chosen:
            yield "", "give one of target, name and hf"
        if len(chosen) > 1:
            yield chosen[-1], f"cannot be given with model.{chosen[0]}; keep one"
        if self.quantize and self.hf is not None and self.lora is None and self.init_from is None:
            yield "quantize", "needs model.lora, since quantized weights cannot be trained"
        if self.quantize and "quantization_config" in self.args:
            yield "quantize", "cannot be given with model.args.quantization_config; keep one"
        if self.lora is not None and self.name is not None:
            yield "lora", "does nothing for a built-in model, which has no pretrained weights to adapt"
        if self.quantize_experts and not (self.quantize or self.init_from or self.lora):
            yield "quantize_experts", "does nothing without model.quantize"
        if any(not token.strip() for token in self.new_tokens):
            yield "new_tokens", "cannot hold a token that is only white space"
        for key in HF_ONLY:
            if self.hf is None and getattr(self, key) not in ([], ModelConfig.model_fields[key].default):
                yield key, "does nothing without model.hf"
