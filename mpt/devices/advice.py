"""Explanations of the usual puzzles, and advice from measured speeds. Pure functions."""

from collections.abc import Mapping
from itertools import combinations

from mpt.devices.inventory import Inventory
from mpt.devices.support import cuda_versions, lacks_kernels, official_builds_for, why_no_gpus, why_unusable

# A matmul is only part of a step, so a smaller gain than this is not worth a change of precision.
WORTHWHILE = 1.25


def explain(inventory: Inventory) -> list[str]:
    """What a user may wonder about this host as a whole."""
    if not inventory.gpus:
        return [f"`workers: auto` uses the CPU: {why_no_gpus(inventory)}"]
    usable = [gpu for gpu in inventory.gpus if why_unusable(gpu, inventory.build) is None]
    advice = [f"`workers: auto` uses {', '.join(gpu.device for gpu in usable) or 'the CPU'}."]
    if inventory.visible_devices is not None:
        hidden = len(inventory.cards) - len(inventory.gpus)
        hides = f"hides {hidden} of this machine's {len(inventory.cards)} GPUs" if hidden > 0 else "is set"
        advice.append(
            f"CUDA_VISIBLE_DEVICES={inventory.visible_devices!r} {hides}. "
            "cuda:0 is the first GPU that it lists."
        )
    if any(lacks_kernels(gpu, inventory.build) for gpu in inventory.gpus):
        advice += _builds_for_all(inventory)
    if len({gpu.name for gpu in inventory.gpus}) > 1:
        advice.append(
            "CUDA numbers the fastest GPU first, which may not be nvidia-smi's order. "
            "CUDA_DEVICE_ORDER=PCI_BUS_ID makes them agree."
        )
    if len({gpu.name for gpu in usable}) > 1:
        advice.append(
            "These GPUs differ. The default policy, `balanced`, splits each batch by measured speed, "
            "and `precision.mode: auto` lets each GPU pick its own precision."
        )
    return advice


def precision_advice(gflops: Mapping[str, float], native: frozenset[str]) -> list[str]:
    """What one device's matmul speeds suggest. bf16 wins a near tie, as it needs no loss scaling."""
    if "fp32" not in gflops:
        return []
    gain = {name: gflops[name] / gflops["fp32"] for name in ("bf16", "fp16") if name in native & set(gflops)}
    best = max(gain, key=lambda name: gain[name] * (WORTHWHILE if name == "bf16" else 1), default=None)
    if best is None or gain[best] < WORTHWHILE:
        advice = ["Train in fp32: no native half precision is clearly faster here."]
    else:
        advice = [f"{best} matmuls run {gain[best]:.1f} times as fast as fp32."]
    if gflops.get("tf32", 0) >= WORTHWHILE * gflops["fp32"]:
        advice.append(
            f"`precision.tf32: true` speeds fp32 matmuls {gflops['tf32'] / gflops['fp32']:.1f} times."
        )
    return advice


def _builds_for_all(inventory: Inventory) -> list[str]:
    if len(inventory.gpus) < 2:
        return []
    if shared := official_builds_for(*inventory.gpus):
        return [f"A torch built for {cuda_versions(shared)} runs all of these GPUs."]
    for one, other in combinations(inventory.gpus, 2):
        first, second = (official_builds_for(gpu) for gpu in (one, other))
        if first and second and not official_builds_for(one, other):
            return [
                f"No official torch build runs both {one.name}, which needs {cuda_versions(first)}, and "
                f"{other.name}, which needs {cuda_versions(second)}. "
                "Make one environment for each, show each its own card with "
                "CUDA_VISIBLE_DEVICES, and join them as two hosts: "
                "`mpt train CONFIG --nnodes 2 --node-rank R --rdzv-endpoint 127.0.0.1:29500`."
            ]
    return []
