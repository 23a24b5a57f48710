"""Runs a Hugging Face causal language model on a padded batch, with a chosen set of optimizations."""

import contextlib
import enum
import functools
import importlib.util
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpt.devices.attention import let_flash_take_fp32
from mpt.devices.local import device_for
from mpt.errors import InputError
from mpt.fastpath import layers
from mpt.fastpath.attention import can_go_per_sample, laid_out, set_per_sample_attention
from mpt.fastpath.head import TrainedRows, chunked_cross_entropy
from mpt.fastpath.linear import is_plain_linear
from mpt.fastpath.norms import norm_forwards
from mpt.fastpath.rotary import rotary_forwards
from mpt.fastpath.rows import Rows, as_given, joined, padded, split_samples


class Optimization(enum.Enum):
    """In the order in which they are tried. The values are their names in messages."""

    COUNTED_HEAD = "the head on counted tokens"
    CHUNKED_HEAD = "the chunked head"
    TRIMMED = "trimmed samples"
    JOINED = "joined samples"
    SHARED_PREFIXES = "shared prefixes"
    LINEAR = "fused linear layers"
    NORM = "fused norms"
    MLP = "fused MLPs"
    ROTARY = "fused rotary embeddings"
    LIGER = "Liger's kernels"
    LAST_MLP = "the last MLP on counted tokens"


_FORWARDS = {
    Optimization.LINEAR: layers.linear_forwards,
    Optimization.NORM: norm_forwards,
    Optimization.MLP: layers.mlp_forwards,
    Optimization.ROTARY: rotary_forwards,
    Optimization.LIGER: layers.liger_forwards,
}


@dataclass(frozen=True)
class TokenLosses:
    """The cross-entropy of each counted token of a batch, in the batch's order."""

    losses: Tensor
    rows: Rows
    batch_size: int
    predicted: Tensor | None  # each token's likeliest word, if that was asked for
    auxiliary: Tensor | None  # a mixture of experts' load-balancing loss, before its coefficient

    def per_sample(self) -> Tensor:
        """The sum over each row of the batch, which is minus the log-probability of its counted tokens."""
        return self.losses.new_zeros(self.batch_size).index_add(0, self.rows.batch_rows, self.losses)

    def accuracy_counts(self) -> Tensor:
        """How many predictions were right, and how many there are."""
        assert self.predicted is not None
        right = self.rows.targets == self.predicted
        return torch.stack([right.sum(), right.new_full((), len(right), dtype=torch.int64)])


@dataclass
class _Pass:
    """What the patched modules need to know of the forward pass that is running."""

    rows: Rows
    optimizations: frozenset[Optimization]
    predict: bool
    predicted: Tensor | None = None


_running: ContextVar[_Pass | None] = ContextVar("running", default=None)


def _pass_with(optimization: Optimization) -> _Pass | None:
    """The running pass, unless it is that of a plain call, or of another FastPath on the same model."""
    running = _running.get()
    return running if running and optimization in running.optimizations else None


class FastPath:
    """Starts with no optimization. `mpt.fastpath.check` finds those that keep this model's results.

    Everything happens inside the model's own call, so hooks on it and on its blocks run as usual.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self.optimizations: frozenset[Optimization] = frozenset()
        self._head = model.get_output_embeddings()
        self._settings = model.config.get_text_config()
        self._per_sample = False
        self.has_flash_attention = let_flash_take_fp32(model)
        self._patches = contextlib.ExitStack()

    @property
    def names(self) -> list[str]:
        return [each.value for each in Optimization if each in self.optimizations]

    @property
    def auxiliary_coefficient(self) -> float:
        """The weight of a mixture of experts' load-balancing loss; 0 unless its config asks for that."""
        if not getattr(self._settings, "output_router_logits", False):
            return 0.0
        for name in ("router_aux_loss_coef", "aux_loss_coef"):
            if hasattr(self._settings, name):
                return getattr(self._settings, name)
        return getattr(getattr(self._settings, "ffn_config", None), "moe_loss_weight", 0.0)  # DBRX

    def candidates(self, compiled: bool = False) -> list[Optimization]:
        """Those that apply to this model, none of them checked. torch.compile fuses layers by itself."""
        self.use([])
        # The load-balancing loss is a statistic of every token, so none may be left out or stand for two.
        every_token = bool(self.auxiliary_coefficient)
        # Llama 4 scales queries by their place in the row, but only after thousands of tokens.
        joins = not getattr(self._settings, "attn_temperature_tuning", False)
        # A joined row's layout lies on one card, and inference may divide the blocks among several.
        devices = list(map(device_for, {weight.device for weight in self.model.parameters()}))
        joins &= sum(not device.is_host for device in devices) < 2
        triton = any(device.runs_triton for device in devices)
        applies = {
            Optimization.COUNTED_HEAD: self._head is not None,
            Optimization.CHUNKED_HEAD: self._head is not None and is_plain_linear(_head_parts(self._head)[0]),
            Optimization.TRIMMED: not every_token,
            Optimization.JOINED: joins,
            Optimization.SHARED_PREFIXES: joins and not every_token and can_go_per_sample(self.model.config),
            Optimization.LINEAR: not compiled,
            Optimization.NORM: not compiled,
            Optimization.MLP: not compiled,
            Optimization.ROTARY: not compiled,
            Optimization.LIGER: not compiled and triton and bool(importlib.util.find_spec("liger_kernel")),
            Optimization.LAST_MLP: not compiled and bool(self._down_to_last_mlp()),
        }
        return [optimization for optimization in Optimization if applies[optimization]]

    def use(self, optimizations: Any) -> None:
        """Take exactly these from now on."""
        self._patches.close()
        self.optimizations = chosen = frozenset(optimizations)
        self._per_sample = set_per_sample_attention(self.model.config, Optimization.JOINED in chosen)
        forwards: layers.Forwards = {}
        # The check runs text, which does not reach a vision tower.
        language = self.model.get_decoder() if hasattr(self.model.config, "vision_config") else self.model
        for optimization, find in _FORWARDS.items():
            if optimization in chosen:
                forwards |= find(self.model if optimization is Optimization.LINEAR else language)
        # A module that has a forward of its own is kept in fp32 or recomputed, and stays as it is.
        forwards = {module: forward for module, forward in forwards.items() if "forward" not in vars(module)}
        if Optimization.LAST_MLP in chosen:
            *around, mlp = self._down_to_last_mlp()
            forwards[mlp] = functools.partial(_on_counted_tokens, around, forwards.get(mlp, mlp.forward))
        if Optimization.CHUNKED_HEAD in chosen:
            forwards[self._head] = functools.partial(torch.compiler.disable(_chunked_head), self._head)
        elif Optimization.COUNTED_HEAD in chosen:
            forwards[self._head] = functools.partial(
                torch.compiler.disable(_counted_head), self._head.forward
            )
        for module, forward in forwards.items():
            self._patches.enter_context(_replaced_forward(module, forward))

    def token_losses(self, batch: Mapping[str, Tensor], predict: bool = False) -> TokenLosses:
        """`batch` has `input_ids`, and may have `attention_mask`, unshifted `labels` and `position_ids`."""
        rows = self._rows(batch)
        self._refuse_unknown_words(rows.host_targets)
        inputs, running = rows.inputs, _Pass(rows, self.optimizations, predict)
        if rows.layout and self._per_sample:
            # Given a mask, transformers leaves it to the attention to tell the samples apart.
            inputs = inputs | {"attention_mask": torch.ones_like(inputs["input_ids"])}
        token = _running.set(running)
        try:
            with laid_out(rows.layout):
                output = self.model(**inputs, use_cache=False)
        finally:
            _running.reset(token)
        if Optimization.CHUNKED_HEAD in self.optimizations:
            losses, predicted = output.logits.flatten(), running.predicted
        else:
            logits = output.logits.flatten(0, 1)
            if Optimization.COUNTED_HEAD not in self.optimizations:
                logits = logits[rows.positions]
            losses = F.cross_entropy(logits.float(), rows.targets, reduction="none")
            predicted = logits.argmax(1) if predict else None
        auxiliary = output.aux_loss if self.auxiliary_coefficient else None
        return TokenLosses(losses, rows, len(batch["input_ids"]), predicted if predict else None, auxiliary)

    def _rows(self, batch: Mapping[str, Tensor]) -> Rows:
        chosen, device = self.optimizations, batch["input_ids"].device
        # A packed row is always taken apart, since the model itself would let its records see each other.
        takes_apart = chosen & {Optimization.TRIMMED, Optimization.JOINED} or "position_ids" in batch
        samples = split_samples(batch, Optimization.TRIMMED in chosen) if takes_apart else None
        if samples is None:
            return as_given(batch)
        if Optimization.JOINED in chosen:
            return joined(samples, device, self._per_sample and Optimization.SHARED_PREFIXES in chosen)
        return padded(samples, device)

    def _refuse_unknown_words(self, targets: np.ndarray) -> None:
        words = getattr(self._head, "out_features", None)
        if words and len(wrong := targets[(targets < 0) | (targets >= words)]):
            raise InputError(
                f"the data has the label {int(wrong[0])}, but the model's vocabulary is 0 to {words - 1}. "
                "Use the model's own tokenizer, and -100 for a token that does not count."
            )

    def _down_to_last_mlp(self) -> list[nn.Module]:
        """The modules around the last block's MLP, then the MLP. Empty if it is of another kind."""
        name = f"layers.{getattr(self._settings, 'num_hidden_layers', 0) - 1}.mlp"
        found = [path for path, _ in self.model.named_modules() if path.endswith(name)]
        if len(found) != 1:
            return []
        parts = found[0].split(".")
        chain = [self.model.get_submodule(".".join(parts[: end + 1])) for end in range(len(parts))]
        return chain if layers.is_swiglu(chain[-1]) and "forward" not in vars(chain[-1]) else []


@contextlib.contextmanager
def _replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    before = vars(module).get("forward")
    module.forward = forward
    yield
    if before is None:
        del module.forward
    else:
        module.forward = before


def _on_counted_tokens(
    around: list[nn.Module], forward: Callable[[Tensor], Tensor], hidden: Tensor
) -> Tensor:
    """Nothing after the last attention looks at other tokens, so theirs can be left at zero."""
    running, flat = _pass_with(Optimization.LAST_MLP), hidden.flatten(0, -2)
    # mpt or transformers may recompute such a block in the backward pass, when the rows are gone.
    wrapped = any("forward" in vars(m) or getattr(m, "gradient_checkpointing", False) for m in around)
    if running is None or wrapped or len(running.rows.positions) > 0.9 * len(flat):
        return forward(hidden)
    positions = running.rows.distinct
    output = forward(flat[positions])
    return output.new_zeros(flat.shape).index_copy(0, positions, output).view(hidden.shape)


def _counted_head(forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    running = _pass_with(Optimization.COUNTED_HEAD)
    return forward(hidden if running is None else hidden.flatten(0, 1)[running.rows.positions][None])


def _head_parts(head: Any) -> tuple[Any, TrainedRows | None]:
    """Return the head's own layer, and the rows of new tokens that peft trains in place of that layer's."""
    if (layer := head._modules.get("token_adapter")) is None or not hasattr(layer, "row_ids"):
        return head, None
    (words,), (values,) = layer.token_indices.values(), layer.trainable_tokens_delta.values()
    is_off = layer.disable_adapters or layer.merged
    return layer.base_layer, None if is_off else TrainedRows(words, layer.row_ids, values)


def _chunked_head(head: Any, hidden: Tensor) -> Tensor:
    """Returns each counted token's loss in place of its logits."""
    if (running := _pass_with(Optimization.CHUNKED_HEAD)) is None:
        return type(head).forward(head, hidden)
    rows, (table, trained) = running.rows, _head_parts(head)
    losses, running.predicted = chunked_cross_entropy(
        hidden.flatten(0, 1)[rows.positions], table.weight, table.bias, rows.targets, running.predict, trained
    )
    return losses[None, :, None]
