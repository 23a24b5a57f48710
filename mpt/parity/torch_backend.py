"""The parity block and the training ops on a torch device."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mpt.devices import local
from mpt.devices.local import DTYPES
from mpt.parity.block import Block
from mpt.parity.cases import LARGE_MEAN, standard_cases
from mpt.parity.checks import Check, Checker, Results, tolerance
from mpt.parity.ops import OPS, Op

_CPU = torch.device("cpu")


def check_device(name: str, repeats: int = 1) -> Results:
    device = local.device_for(name)
    info = device.describe()
    results = Results()
    with local.tf32_allowed(False):
        for precision in DTYPES:
            if precision == "bf16" and not (info.native_bf16 or device.emulates(torch.bfloat16)):
                results.skipped.append(f"bf16 on {name} ({info.name}), which has no bf16 hardware")
                continue
            checker = Checker("torch", name, info.name, precision, repeats)
            results.checks += check_blocks(checker)
            for op in OPS:
                results.checks += check_op(checker, op)
    return results


def check_blocks(checker: Checker) -> Iterator[Check]:
    device, dtype = torch.device(checker.device), DTYPES[checker.precision]
    for case in standard_cases():
        # On CUDA, a half GroupNorm rounds its mean to half by design. Training runs norms in fp32.
        if case.name != LARGE_MEAN or dtype == torch.float32:
            rounded = case.with_tensors(lambda array: _numpy(torch.from_numpy(array.copy()).to(dtype)))
            yield checker.check_block(rounded, lambda block: run_block(block, device, dtype))


def run_block(block: Block, device: torch.device, dtype: torch.dtype) -> np.ndarray:
    with local.typed_errors(device):
        x, weight, bias, gamma, beta = (
            torch.from_numpy(array.copy()).to(device, dtype) for array in block.tensors.values()
        )
        x = F.conv3d(x, weight, bias, block.stride, block.padding)
        x = F.silu(F.group_norm(x, block.groups, gamma, beta, block.eps))
        return _numpy(F.interpolate(x, scale_factor=2, mode="nearest"))


def check_op(checker: Checker, op: Op) -> list[Check]:
    """Two checks: the output, and whichever argument's gradient is worst for its tolerance."""
    device, dtype = torch.device(checker.device), DTYPES[checker.precision]
    generator = torch.Generator().manual_seed(0)
    arguments = [torch.randn(shape, generator=generator).to(dtype) for shape in op.shapes]
    output = op.function(*(argument.double() for argument in arguments))
    upstream = torch.randn(output.shape, generator=generator).to(dtype)
    expected = _differentiate(op, arguments, upstream, _CPU, torch.float64)

    def check(case: str, index: int) -> Check:
        return checker.check(
            case,
            lambda: _differentiate(op, arguments, upstream, device, dtype)[index],
            expected[index],
            tolerance(checker.precision, expected[index]),
        )

    gradients = [check(f"{op.name}-backward", index) for index in range(1, len(expected))]
    worst = max(gradients, key=lambda one: (not one.passed, (one.max_abs_err or 0) / one.tolerance))
    return [check(f"{op.name}-forward", 0), worst]


def _differentiate(
    op: Op, arguments: Sequence[Tensor], upstream: Tensor, device: torch.device, dtype: torch.dtype
) -> list[np.ndarray]:
    """The output, then each argument's gradient."""
    with local.typed_errors(device):
        leaves = [argument.to(device, dtype, copy=True).requires_grad_() for argument in arguments]
        output = op.function(*leaves)
        gradients = torch.autograd.grad((output * upstream.to(device, dtype)).sum(), leaves)
        return [_numpy(tensor) for tensor in (output, *gradients)]


def _numpy(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy()
