"""The start-up check: which optimizations give this model's own loss and gradients, on a small batch."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mpt.data.batches import IGNORE
from mpt.devices.local import is_out_of_memory
from mpt.fastpath.norms import normalizes_alike
from mpt.fastpath.path import FastPath, Optimization, TokenLosses
from mpt.fastpath.rotary import rotates_alike
from mpt.precision.mode import Precision
from mpt.precision.replay import preserved
from mpt.runs.events import Note

# Relative errors that rounding explains: in fp32, in a GPU's TF32, and with half or quantized weights.
FP32_TOLERANCE, TF32_TOLERANCE, HALF_TOLERANCE = 1e-3, 3e-2, 0.25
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


def choose_optimizations(path: FastPath, compiled: bool = False) -> dict[Optimization, str]:
    """Leave `path` with every candidate that passes. Returns the others, each with the reason."""
    candidates = path.candidates(compiled)
    failed = {each: reason for each, reason in UNSUITED.items() if each not in candidates}
    for candidate, is_alike in FORMULAS.items():
        if candidate in candidates and not is_alike(path.model):
            candidates.remove(candidate)
            failed[candidate] = "the model has a formula of its own"
    with _probing(path.model):
        checker = _Checker(path)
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
        path.use([])  # leaving the probe puts every module's attributes back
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


class _Checker:
    """Runs the plain model once, and then compares sets of optimizations with it."""

    def __init__(self, path: FastPath) -> None:
        self._path, self._model = path, path.model
        weights = list(self._model.parameters())
        device, types = weights[0].device, {weight.dtype for weight in weights}
        name = "bf16" if torch.bfloat16 in types else "fp16" if torch.float16 in types else "fp32"
        self._precision = Precision(name, device)
        exact = FP32_TOLERANCE if device.type == "cpu" else TF32_TOLERANCE
        self._tolerance = exact if types == {torch.float32} else HALF_TOLERANCE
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

    def _run(self) -> _Result:
        gradients: dict[str, Tensor] = {}
        nudges: list[Tensor] = []

        def keep(name: str, weight: Any) -> None:
            flat, weight.grad = weight.grad.flatten().float(), None
            gradients[name] = torch.cat([flat.norm()[None], flat[:: len(flat) // KEPT_VALUES | 1]])

        def nudge(_: nn.Module, __: Any, embedded: Tensor) -> Tensor:
            nudges.append(torch.zeros_like(embedded, requires_grad=True))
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
            losses = (
                found.losses if found.auxiliary is None else torch.cat([found.losses, found.auxiliary[None]])
            )
            with self._precision.backward():
                # First, since Liger's backward pass overwrites what it saved. A leak shows all the same.
                losses.mean().backward(retain_graph=True)
                _refuse_leaks(found, nudges[0])
        return _Result(losses.detach(), gradients)

    def _compare(self, found: _Result) -> None:
        expected = self._expected
        error = float((found.losses - expected.losses).norm() / expected.losses.norm())
        if not error <= LOSS_SHARE * self._tolerance:
            raise Mismatch(f"at start-up the loss was off by {error:.0e} of its size")
        # Some gradients are zero but for rounding, as that of the keys' bias is.
        floor = 0.01 * max((float(gradient[0]) for gradient in expected.gradients.values()), default=0.0)
        for name, theirs in expected.gradients.items():
            ours = found.gradients.get(name, torch.zeros_like(theirs))
            for part in (slice(1), slice(1, None)):
                if not (ours - theirs)[part].norm() <= self._tolerance * (theirs[part].norm() + floor):
                    raise Mismatch(f"at start-up the gradient of {name} differed")


def _refuse_leaks(found: TokenLosses, nudge: Tensor) -> None:
    """The last sample's loss has no gradient at all for the others' tokens, in any precision."""
    rows = found.rows
    if rows.layout is None:
        return
    last = found.losses[rows.batch_rows == found.batch_size - 1].sum()
    (gradient,) = torch.autograd.grad(last, nudge, retain_graph=True)
    if gradient[0, : -rows.layout.lengths[-1]].any():
        raise Mismatch("the model would let one sample see the one before")


def _probe_batch(vocabulary: int, device: torch.device) -> dict[str, Tensor]:
    """Three samples of unlike lengths, each with a prompt. The first two begin alike."""
    tokens = torch.randint(min(vocabulary, 2000), (3, 10), generator=torch.Generator().manual_seed(0))
    tokens[1, :4] = tokens[0, :4]
    tokens[2, 0] = (tokens[0, 0] + 1) % vocabulary
    places = torch.arange(10)
    real, counted = places < torch.tensor([[8], [10], [7]]), places >= torch.tensor([[2], [6], [3]])
    labels = tokens.masked_fill(~(real & counted), IGNORE)
    return {
        "input_ids": tokens.to(device),
        "attention_mask": real.long().to(device),
        "labels": labels.to(device),
    }


@contextlib.contextmanager
def _probing(model: nn.Module) -> Iterator[None]:
    """Dropout is off, and LoRA's B is not zero, which would leave A with no gradient to compare."""
    modes = {module: module.training for module in model.modules()}
    zeros = [(w, w.data) for name, w in model.named_parameters() if ".lora_B." in name and not w.any()]
    generator = torch.Generator().manual_seed(0)
    model.eval()
    try:
        for weight, data in zeros:
            weight.data = 0.01 * torch.randn(data.shape, generator=generator).to(data)
        with preserved(model, next(model.parameters()).device):
            yield
    finally:
        for weight, data in zeros:
            weight.data = data
        for module, training in modes.items():
            module.training = training
