"""CPU stand-ins for the operators that torch has only for a GPU. They refuse what the real ones do."""

import contextlib
import functools

import torch

HALVES = (torch.float16, torch.bfloat16)


def require(condition, message):
    if not condition:
        raise RuntimeError(message)


def _odds(query, key, bounds, window, scale):
    """Causal attention's weights. `window` counts the keys before a query's own. Heads may be grouped."""
    places = torch.arange(len(query))
    sample, distance = torch.bucketize(places, bounds, right=True), places[:, None] - places
    seen = (sample[:, None] == sample) & (distance >= 0) & (distance <= window)
    scores = torch.einsum("qhd,khd->hqk", query.float(), _for_each_head(key, query)) * scale
    return scores.masked_fill(~seen, -torch.inf).softmax(2)


def _for_each_head(part, query):
    return part.float().repeat_interleave(query.shape[1] // part.shape[1], 1)


def _attend(query, key, value, bounds, longest, window, scale):
    require(bounds.dtype == torch.int32, "cu_seqlens must have dtype int32")
    require(longest == bounds.diff().max() and bounds[-1] == len(query), "the samples are not as described")
    require(query.dtype == key.dtype == value.dtype, "query, key and value must have the same dtype")
    require(all(part.stride(2) == 1 for part in (query, key, value)), "the last dimension must be contiguous")
    with torch.autocast("cpu", enabled=False):
        odds = _odds(query, key, bounds, window, scale or query.shape[2] ** -0.5)
        output = torch.einsum("hqk,khd->qhd", odds, _for_each_head(value, query))
    return output.type(query.dtype).contiguous(), odds.sum(2)


def _attend_backward(gradient, query, key, value, bounds, window, scale):
    scale = scale or query.shape[2] ** -0.5
    odds = _odds(query, key, bounds, window, scale)
    slopes = torch.einsum("qhd,khd->hqk", gradient.float(), _for_each_head(value, query))
    slopes = odds * (slopes - (odds * slopes).sum(2, keepdim=True)) * scale
    grouped = [
        torch.einsum("hqk,qhd->khd", left, right.float()).unflatten(1, (key.shape[1], -1)).sum(2)
        for left, right in ((slopes, query), (odds, gradient))
    ]
    for_query = torch.einsum("hqk,khd->qhd", slopes, _for_each_head(key, query))
    return [each.type(query.dtype).contiguous() for each in (for_query, *grouped)]


def _flash_window(options):
    left = options.get("window_size_left")
    return torch.inf if left in (None, -1) else left


def flash_forward(capability, query, key, value, bounds, _, longest, __, dropout, causal, ___, **options):
    require(capability >= (8, 0), "FlashAttention only supports Ampere GPUs or newer.")
    require(query.dtype in HALVES, "FlashAttention only support fp16 and bf16 data type")
    require(query.shape[2] % 8 == 0 and query.shape[2] <= 256, "head_size must be a multiple of 8, up to 256")
    require(key.shape == value.shape, "key and value must have the same shape")
    assert (causal or options["window_size_right"] == 0) and not dropout, "not modelled"
    found = _attend(query, key, value, bounds, longest, _flash_window(options), options.get("scale"))
    return *found, *(torch.empty(0) for _ in range(3))


def flash_backward(_, gradient, query, key, value, __, ___, bounds, *others, **options):
    return _attend_backward(gradient, query, key, value, bounds, _flash_window(options), options.get("scale"))


def _efficient_window(options):
    return (options.get("window_size") or torch.inf) - 1


def efficient_forward(
    capability, query, key, value, bias, bounds, _, longest, __, dropout, mask, *___, **options
):
    require(query.ndim == 4 and len(query) == 1, "cu_seqlen only supports batch_size=1")
    require(query.shape[2] == key.shape[2] == value.shape[2], "query, key and value must have the same heads")
    half = query.dtype in HALVES
    multiple = 16 // query.itemsize if capability >= ((7, 0) if half else (8, 0)) else 1
    has_kernel = query.dtype != torch.bfloat16 or capability >= (8, 0)
    aligned = query.shape[3] % multiple == value.shape[3] % multiple == 0
    require(has_kernel and aligned, "cutlassF: no kernel found to launch!")
    assert mask == 1 and bias is None and not dropout, "not modelled"
    window, scale = _efficient_window(options), options.get("scale")
    output, sums = _attend(query[0], key[0], value[0], bounds, longest, window, scale)
    return output[None], sums, torch.empty(()), torch.empty(()), longest, longest


def efficient_backward(_, gradient, query, key, value, bias, output, bounds, *others, **options):
    require(query.shape[2] == key.shape[2] == value.shape[2], "query, key and value must have the same heads")
    window, scale = _efficient_window(options), options.get("scale")
    found = _attend_backward(gradient[0], query[0], key[0], value[0], bounds, window, scale)
    return *(each[None] for each in found), None


def rms_norm_forward(_, x, shape, weight, eps):
    require(weight is None or weight.dtype == x.dtype, "the weight must have the input's dtype")
    factor = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return (x * factor * (1 if weight is None else weight)).type(x.dtype), factor


def rms_norm_backward(_, gradient, x, shape, factor, weight, needed):
    unit, scaled = x * factor, gradient.float() * (1 if weight is None else weight)
    for_x = (scaled - unit * (scaled * unit).mean(-1, keepdim=True)) * factor
    for_weight = (gradient * unit).reshape(-1, *shape).sum(0).type(x.dtype) if needed[1] else None
    return for_x.type(x.dtype), for_weight


KERNELS = {
    "_flash_attention_forward": flash_forward,
    "_flash_attention_backward": flash_backward,
    "_efficient_attention_forward": efficient_forward,
    "_efficient_attention_backward": efficient_backward,
    "_fused_rms_norm": rms_norm_forward,
    "_fused_rms_norm_backward": rms_norm_backward,
}


@contextlib.contextmanager
def installed(capability_of):
    def run(kernel, first, *args, **kwargs):
        return kernel(capability_of(first), first, *args, **kwargs)

    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in KERNELS.items():
            library.impl(name, functools.partial(run, kernel), "CPU")
        yield
