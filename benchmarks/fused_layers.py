"""What does each of the fast path's fused layers gain?

    python benchmarks/fused_layers.py [--precision bf16 fp32] [--full] [--device cuda:0]

It times a pass of eight chats through a model of SmolLM2-135M's shape, with the whole fast path and then
without each layer, in interleaved rounds. It also weighs what the pass keeps for its backward pass. A layer
that gains under 3% in both is not worth its code. It needs the `hf` extra, and no network.
"""

import argparse
import os
import statistics
import sys
import time

import peft
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from mpt.data.batches import IGNORE, to_device
from mpt.devices.local import device_for
from mpt.fastpath.path import FastPath, Optimization
from mpt.launch.workers.torchrun import ALLOCATOR, SMALL_KERNEL_CACHE
from mpt.precision.mode import Precision
from mpt.precision.placement import FrozenWeights

LAYERS = [Optimization[name] for name in ("LINEAR", "NORM", "MLP", "ROTARY", "LIGER", "LAST_MLP")]
LENGTHS, SYSTEM_PROMPT = [62, 75, 88, 104, 131, 160, 214, 310], 24
SHAPE = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}


def chats() -> dict[str, torch.Tensor]:
    """Return a padded batch with a shared prompt, in which the second half of each chat counts."""
    lengths, places = torch.tensor(LENGTHS)[:, None], torch.arange(max(LENGTHS))
    tokens = torch.randint(49152, (len(LENGTHS), max(LENGTHS)))
    tokens[:, :SYSTEM_PROMPT] = torch.arange(SYSTEM_PROMPT)
    labels = tokens.masked_fill((places >= lengths) | (places < lengths // 2), IGNORE)
    return {"input_ids": tokens, "attention_mask": (places < lengths).long(), "labels": labels}


def take_pass(path: FastPath, batch: dict[str, torch.Tensor], precision: Precision) -> float:
    """Return the seconds of a forward and a backward pass."""
    path.model.zero_grad()
    start = time.perf_counter()
    with precision.forward():
        loss = path.token_losses(batch).losses.mean()
    with precision.backward():
        loss.backward()
    device_for(precision.device).synchronize()
    return time.perf_counter() - start


def kept_bytes(path: FastPath, batch: dict[str, torch.Tensor], precision: Precision) -> int:
    """Take a pass, and return the size of the activations that it keeps for the backward pass."""
    kept = {}

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        take_pass(path, batch, precision)
    weights = {weight.untyped_storage().data_ptr() for weight in path.model.parameters()}
    return sum(size for address, size in kept.items() if address not in weights)


def measure(precision: Precision, options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=49152, num_hidden_layers=options.blocks, **SHAPE))
    if not options.full:
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    FrozenWeights(model, precision.device, []).settle(precision.name)
    path, batch = FastPath(model), to_device(chats(), precision.device)
    everything = set(path.candidates())
    seconds = {left_out: [] for left_out in (None, *LAYERS) if left_out in {None, *everything}}
    kept = {}
    for number in range(options.rounds + 1):
        for left_out, times in seconds.items():
            path.use(everything - {left_out})
            if number:
                times.append(take_pass(path, batch, precision))
            else:  # which also warms up
                kept[left_out] = kept_bytes(path, batch, precision)
    whole = seconds.pop(None)
    print(
        f"{precision.name}: {sum(LENGTHS) / min(whole):.0f} tokens a second, keeping {kept[None] >> 20} MiB"
    )
    for layer, times in seconds.items():
        gains = [without / with_it - 1 for without, with_it in zip(times, whole, strict=True)]
        print(
            f"  without {layer.value:32} time {statistics.median(gains):+.1%} ({min(gains):+.1%} to "
            f"{max(gains):+.1%}), kept {kept[layer] / kept[None] - 1:+.0%}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--precision", nargs="+", default=["bf16", "fp32"], choices=["bf16", "fp16", "fp32"])
    parser.add_argument("--full", action="store_true", help="train every weight, and not a LoRA adapter")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--blocks", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    device, settings = device_for(options.device), ALLOCATOR | SMALL_KERNEL_CACHE
    if (
        device.is_host and settings.keys() - os.environ.keys()
    ):  # a worker's, which are read as a process starts
        os.execve(sys.executable, [sys.executable, *sys.argv], settings | dict(os.environ))
    device.activate(tf32=False)
    for name in options.precision:
        measure(Precision(name, options.device), options)


if __name__ == "__main__":
    main()
