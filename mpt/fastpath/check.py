"""The start-up check: which optimizations give this model's own loss and gradients, on a small batch."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mpt.data.batches import IGNORE
from mpt.devices.local import is_out_of_memory, tf32_allowed
from mpt.fastpath.norms import normalizes_alike
from mpt.fastpath.path import FastPath, Optimization
from mpt.fastpath.rotary import rotates_alike
from mpt.fastpath.thinning import one_block_of_each_kind
from mpt.precision.replay import precision_of_weights, preserved
from mpt.runs.events import Note

# Relative errors that rounding explains: in fp32, and with half or quantized weights.
FP32_TOLERANCE, HALF_TOLERANCE = 1e-3, 0.25
NOISE_FACTOR = 3  # past the second, an error may be this many times what one rounding does to the plain model
LOSS_SHARE = 0.1  # of that tolerance, for the losses, which rounding moves less than it does gradients
KEPT_VALUES = 2048  # of each gradient, so that the check needs no room for a second set
NEEDS = {Optimization.SHARED_PREFIXES: Optimization.JOINED}
# These are compared in fp32 first, since a slightly different formula would pass for half weights' rounding.
FORMULAS = {
    Optimization.NORM: normalizes_alike,
    Optimization.LIGER: normalizes_alike,
    Optimization.ROTARY: rotates_alike,
}

FALLBACKS = {
    Optimization.JOINED: "Samples run in padded groups of like length, and are not joined",
    Optimization.CHUNKED_HEAD: "The model's own head makes the logits, and not in chunks",
}

UNSUITED = {
    Optimization.JOINED: "the model's attention depends on a token's place in the row",
    Optimization.CHUNKED_HEAD: "it is not a plain linear layer in the worker's precision",
}


class Mismatch(Exception):
    """Its message says how an optimization changed the result."""


@dataclass(frozen=True)
class _Result:
    losses: Tensor
    gradients: dict[str, Tensor]  # each one's norm, then some of its values

    def distances(self, other: "_Result") -> Tensor:
        """Return how far `other` is: in the losses, and then in each gradient's norm and in its values."""
        gaps = [self.losses - other.losses]
        for name, own in self.gradients.items():
            gap = own - other.gradients.get(name, 0)
            gaps += [gap[:1], gap[1:]]
        return torch.stack([gap.float().norm() for gap in gaps]).cpu()


def choose_optimizations(path: FastPath, compiled: bool = False) -> dict[Optimization, str]:
    """Leave `path` with every candidate that passes. Returns the others, each with the reason."""
    candidates = path.candidates(compiled)
    failed = {each: reason for each, reason in UNSUITED.items() if each not in candidates}
    for candidate, is_alike in FORMULAS.items():
        if candidate in candidates and not is_alike(path.model):
            candidates.remove(candidate)
            failed[candidate] = "the model has a formula of its own"
    with _checking(path) as checker:
        if checker.changes_logits and Optimization.CHUNKED_HEAD in candidates:
            candidates.remove(Optimization.CHUNKED_HEAD)
            failed[Optimization.CHUNKED_HEAD] = "the model scales or caps its logits"
        passed = candidates
        if checker.objection(candidates):
            passed = []
            for candidate in candidates:
                if NEEDS.get(candidate) in failed:
                    continue
                if reason := checker.objection([*passed, candidate]):
                    failed[candidate] = reason
                else:
                    passed.append(candidate)
    path.use(passed)
    return failed


def assume_optimizations(path: FastPath, compiled: bool = False) -> None:
    """Leave `path` with those that its config suggests will pass. For estimates only: nothing is checked."""
    settings, doubtful = path.model.config.get_text_config(), set()
    scalings = ("final_logit_softcapping", "logit_scale", "logits_scaling", "lm_head_multiplier")
    if any(getattr(settings, name, None) not in (None, 1) for name in scalings):
        doubtful.add(Optimization.CHUNKED_HEAD)
    kinds = set(getattr(settings, "layer_types", None) or ())
    if kinds - {"full_attention", "sliding_attention"} or not path.model._supports_attention_backend:
        doubtful.add(Optimization.JOINED)
    path.use(set(path.candidates(compiled)) - doubtful)


def describe_fallbacks(failed: dict[Optimization, str]) -> list[Note]:
    return [
        Note(
            severity="info",
            code="fast-path-fallback",
            message=f"{FALLBACKS.get(failure, f'This model runs without {failure.value}')}: {reason}.",
        )
        for failure, reason in failed.items()
    ]


@contextlib.contextmanager
def _checking(path: FastPath) -> Iterator["_Checker"]:
    """Yield a checker of one block of each kind, or of the whole model if it cannot run without the rest."""
    checker = None
    with one_block_of_each_kind(path.model) as skipped, _probing(path):
        try:
            checker = _Checker(path)
        except Exception as error:  # as where a block reads the keys of an earlier one
            if not skipped or is_out_of_memory(error):
                raise
        if checker:
            yield checker
    if not checker:
        with _probing(path):
            yield _Checker(path)


class _Checker:
    """Runs the plain model once, and then compares sets of optimizations with it."""

    def __init__(self, path: FastPath) -> None:
        self._path, self._model = path, path.model
        self._precision = precision_of_weights(self._model)
        device, quantized = (
            self._precision.device,
            not all(w.is_floating_point() for w in self._model.parameters()),
        )
        self._is_exact = self._precision.name == "fp32" and not (quantized or path.has_flash_attention)
        self._batch = _probe_batch(self._model.config.get_text_config().vocab_size, device)
        logits: list[Tensor] = []

        def record(_: nn.Module, __: Any, output: Any) -> None:
            logits.append(getattr(output, "logits", output).detach().clone())

        with contextlib.ExitStack() as hooks:
            for module in filter(None, (self._model.get_output_embeddings(), self._model)):
                hooks.enter_context(module.register_forward_hook(record))
            self._expected = self._run()
        self.changes_logits = not torch.equal(logits[0].float(), logits[-1].float())

    def objection(self, optimizations: list[Optimization]) -> str | None:
        """Why these cannot be used together, or None if they can."""
        try:
            self._path.use(optimizations)
            self._compare(self._run())
        except Mismatch as mismatch:
            return str(mismatch)
        except Exception as error:  # a model's own code may refuse in any way
            if isinstance(error, RuntimeError) and is_out_of_memory(error):
                raise
            return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        return None

    def _run(self, noise: float = 0.0) -> _Result:
        """Take a forward and a backward pass, with the embeddings moved by about `noise` of their size."""
        gradients: dict[str, Tensor] = {}
        nudges: list[Tensor] = []

        def keep(name: str, weight: Any) -> None:
            flat, weight.grad = weight.grad.flatten().float(), None
            gradients[name] = torch.cat([flat.norm()[None], flat[:: len(flat) // KEPT_VALUES | 1]])

        def nudge(_: nn.Module, __: Any, embedded: Tensor) -> Tensor:
            nudges.append(torch.zeros_like(embedded, requires_grad=True))
            if noise:
                draws = torch.randn(embedded.shape, generator=torch.Generator().manual_seed(0))
                embedded = embedded + embedded.detach() * (noise * draws).to(embedded)
            return embedded + nudges[-1]

        with contextlib.ExitStack() as hooks, torch.enable_grad():
            for name, weight in self._model.named_parameters():
                if weight.requires_grad:
                    hooks.enter_context(
                        weight.register_post_accumulate_grad_hook(
                            lambda weight, name=name: keep(name, weight)
                        )
                    )
            hooks.enter_context(self._model.get_input_embeddings().register_forward_hook(nudge))
            with self._precision.forward():
                found = self._path.token_losses(self._batch)
            # The first sample is left out of the loss, so its tokens get a gradient only through a leak.
            loss = (found.losses * (found.rows.batch_rows > 0)).mean()
            with self._precision.backward():
                if found.auxiliary is None:
                    loss.backward()
                    losses, for_tokens = found.losses, nudges[0].grad
                else:  # which does depend on every token
                    # First, since Liger's backward pass overwrites what it saved. A leak shows all the same.
                    (loss + found.auxiliary / len(found.losses)).backward(retain_graph=True)
                    (for_tokens,) = torch.autograd.grad(loss, nudges[0])
                    losses = torch.cat([found.losses, found.auxiliary[None]])
        layout = found.rows.layout
        if layout and for_tokens is not None and for_tokens[0, : layout.lengths[0]].any():
            raise Mismatch("the model would let one sample see the one before")
        return _Result(losses.detach(), gradients)

    def _compare(self, found: _Result) -> None:
        expected = self._expected
        errors, sizes = expected.distances(found), self._sizes
        allowed = (FP32_TOLERANCE if self._is_exact else HALF_TOLERANCE) * sizes
        if not self._is_exact and not (errors <= allowed).all():
            allowed = allowed + NOISE_FACTOR * self._rounding_noise
        if not errors[0] <= allowed[0]:
            raise Mismatch(
                f"at start-up the loss was off by {LOSS_SHARE * errors[0] / sizes[0]:.0e} of its size"
            )
        for name, agrees in zip(expected.gradients, (errors <= allowed)[1:].view(-1, 2).all(1), strict=True):
            if not agrees:
                raise Mismatch(f"at start-up the gradient of {name} differed")

    @functools.cached_property
    def _sizes(self) -> Tensor:
        """What each of `_Result.distances` is measured against."""
        sizes = self._expected.distances(_Result(torch.zeros_like(self._expected.losses), {}))
        # Some gradients are zero but for rounding, as that of the keys' bias is.
        floor = 0.01 * max(sizes[1::2].tolist(), default=0.0)
        return torch.cat([LOSS_SHARE * sizes[:1], sizes[1:] + floor])

    @functools.cached_property
    def _rounding_noise(self) -> Tensor:
        """How far the plain model's own results move when its embeddings move by one rounding."""
        self._path.use([])
        half = torch.bfloat16 if self._precision.name == "fp32" else self._precision.dtype
        noise = self._expected.distances(self._run(noise=torch.finfo(half).eps)) / self._sizes
        # A gradient's norm is one number, and may stay put by chance while its values move.
        noise[1:] = noise[1:].view(-1, 2).amax(1).repeat_interleave(2)
        return noise.nan_to_num(0, 0) * self._sizes


def _probe_batch(vocabulary: int, device: torch.device) -> dict[str, Tensor]:
    """Three samples of unlike lengths, each with a prompt. The last two begin alike."""
    tokens = torch.randint(min(vocabulary, 2000), (3, 10), generator=torch.Generator().manual_seed(0))
    tokens[2, :4] = tokens[1, :4]
    tokens[0, 0] = (tokens[1, 0] + 1) % vocabulary
    places = torch.arange(10)
    real, counted = places < torch.tensor([[7], [8], [10]]), places >= torch.tensor([[3], [2], [6]])
    labels = tokens.masked_fill(~(real & counted), IGNORE)
    return {
        "input_ids": tokens.to(device),
        "attention_mask": real.long().to(device),
        "labels": labels.to(device),
    }


@contextlib.contextmanager
def _probing(path: FastPath) -> Iterator[None]:
    """Dropout and TF32 are off, and LoRA's B is not zero, which would leave A with no gradient to compare."""
    model = path.model
    modes = {module: module.training for module in model.modules()}
    zeros = [(w, w.data) for name, w in model.named_parameters() if ".lora_B." in name and not w.any()]
    generator = torch.Generator().manual_seed(0)
    model.eval()
    try:
        for weight, data in zeros:
            weight.data = 0.01 * torch.randn(data.shape, generator=generator).to(data)
        with preserved(model, precision_of_weights(model).device), tf32_allowed(False):
            yield
            path.use([])  # leaving `preserved` puts every module's attributes back
    finally:
        for weight, data in zeros:
            weight.data = data
        for module, training in modes.items():
            module.training = training
