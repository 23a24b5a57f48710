from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from mpt.precision.autocast import autocast, autocast_state
from mpt.precision.fp32_ops import DEFAULT_FP32_OPS, missing_rules
from mpt.precision.mode import Precision
from mpt.precision.op_log import OpLog

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
OPS = [
    ("softmax", lambda x: x.softmax(-1)),
    ("softmax", lambda x: F.log_softmax(x, dim=1)),
    ("layer_norm", lambda x: F.layer_norm(x, [4])),
    ("layer_norm", lambda x: F.layer_norm(x, [4], x[0], x[1])),
    ("layer_norm", lambda x: F.group_norm(x, 2)),
    ("layer_norm", lambda x: F.rms_norm(x, [4], x[0])),
    ("embedding", lambda x: F.embedding(torch.tensor([1], device=x.device), x)),
    ("embedding", lambda x: F.embedding_bag(torch.tensor([[1, 2]], device=x.device), x)),
    ("reductions", lambda x: x.sum()),
    ("reductions", lambda x: x.mean(1, keepdim=True)),
    ("reductions", lambda x: x.var(0, correction=0)),
    ("reductions", lambda x: x.cumsum(0)),
    ("reductions", lambda x: x.norm()),
    ("loss", lambda x: F.cross_entropy(x, torch.arange(4, device=x.device))),
    ("loss", lambda x: F.mse_loss(x, x.T)),
]


def matmul_dtype():
    return (torch.ones(2, 2) @ torch.ones(2, 2)).dtype


def test_state_nests_and_is_restored_after_an_exception():
    before = autocast_state()
    with autocast("cpu", torch.float16, fp32_ops=["softmax"]):
        outer = autocast_state()
        assert (outer.enabled, outer.dtype, outer.fp32_ops) == (True, torch.float16, {"softmax"})
        with pytest.raises(KeyError), autocast("cpu", torch.bfloat16, fp32_ops=[]):
            assert matmul_dtype() == torch.bfloat16
            raise KeyError
        assert autocast_state() == outer
    assert autocast_state() == before


def test_a_snapshot_crosses_threads_and_the_state_does_not():
    def restored(snapshot):
        with snapshot.restore():
            return autocast_state(), matmul_dtype()

    disabled = autocast_state()
    with autocast("cpu", torch.float16), ThreadPoolExecutor(1) as thread:
        assert thread.submit(autocast_state).result() == disabled
        assert thread.submit(restored, autocast_state()).result() == (autocast_state(), torch.float16)
        assert restored(disabled)[1] == torch.float32


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("category", "op"), OPS)
def test_a_listed_category_runs_in_fp32_and_an_unlisted_one_follows_torch(device, category, op):
    values = torch.randn(4, 4, device=device).half().requires_grad_()
    with autocast(device, fp32_ops=[category]):
        listed = op(values)
    with autocast(device, fp32_ops=["gradient_accumulation", "optimizer_update"]):
        unlisted = op(values)
    with torch.autocast(device, torch.float16):
        assert unlisted.dtype == op(values).dtype
    torch.testing.assert_close(listed, op(values.float()))
    assert listed.requires_grad
    if device == "cpu" and category != "loss":
        assert unlisted.dtype == torch.float16


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_a_sparse_half_table_gives_fp32_rows_and_keeps_its_sparse_gradient(kind):
    table = kind(5, 3, sparse=True).half()
    with autocast("cpu", fp32_ops=["embedding"]):
        rows = table(torch.tensor([[1]]))
    rows.sum().backward()
    assert (rows.dtype, table.weight.grad.is_sparse) == (torch.float32, True)


def test_a_named_dtype_and_integers_are_left_alone():
    with autocast("cpu", fp32_ops=["softmax", "reductions"]):
        assert torch.ones(2).half().softmax(0, dtype=torch.float16).dtype == torch.float16
        assert torch.arange(3).sum().dtype == torch.int64
        assert torch.ones(2).double().sum().dtype == torch.float64


def test_fp32_ops_reach_inside_torchs_own_layers():
    attention, values = nn.MultiheadAttention(4, 1), torch.randn(3, 4)
    for fp32_ops, dtype in (["softmax"], torch.float32), ([], torch.float16):
        with autocast("cpu", fp32_ops=fp32_ops):
            assert attention(values, values, values)[1].dtype == dtype


@pytest.mark.parametrize("affine", [True, False])
def test_batch_norm_keeps_fp32_statistics_over_half_values(affine):
    values = (torch.randn(512, 2, generator=torch.Generator().manual_seed(0)) + 100).bfloat16()
    norm = nn.BatchNorm1d(2, affine=affine, track_running_stats=affine, momentum=1.0).bfloat16()
    with autocast("cpu", torch.bfloat16, fp32_ops=["batch_norm_stats"]):
        output = norm(values)
    exact = F.batch_norm(values.double(), None, None, training=True)
    assert output.dtype == torch.bfloat16
    assert (output - exact).abs().max() < 0.01
    if affine:
        assert norm.running_mean.tolist() == [100, 100]


def test_the_defaults_add_almost_nothing_to_cudas_autocast():
    added = {op.name() for category in DEFAULT_FP32_OPS for op in missing_rules(category, "cuda")}
    assert added <= {"aten::cross_entropy_loss", "aten::rms_norm"}


def test_an_unknown_category_is_refused():
    with pytest.raises(ValueError, match="sofmax; choose from loss, softmax"):
        autocast("cpu", fp32_ops=["sofmax"])


def test_a_forward_without_gradients_does_not_cost_the_next_its_gradients():
    layer, values = nn.Linear(2, 2), torch.ones(1, 2)
    with autocast("cpu"):
        with torch.no_grad():
            layer(values)
        layer(values).sum().backward()
    assert layer.weight.grad.tolist() == [[1, 1], [1, 1]]


@pytest.mark.parametrize("device", DEVICES)
def test_a_models_own_checkpointing_recomputes_in_the_same_dtypes(device):
    block = nn.Sequential(nn.Linear(4, 4), nn.Softmax(-1), nn.LayerNorm(4)).to(device)
    values, precision = torch.randn(3, 4, device=device), Precision("fp16", device, ["softmax", "reductions"])

    def gradient(run):
        with precision.forward():
            loss = run(values)[0, 0]
        with precision.backward():
            return torch.autograd.grad(loss, block[0].weight)[0]

    assert gradient(lambda x: checkpoint(block, x, use_reentrant=False)).equal(gradient(block))


def test_the_op_log_lists_category_and_dtype():
    model = nn.Sequential(nn.Conv1d(1, 1, 1), nn.Linear(4, 4), nn.ReLU(), nn.LayerNorm(4), nn.Softmax(-1))
    values = torch.ones(1, 1, 4)
    with OpLog() as log, autocast("cpu", torch.bfloat16):
        model(values)
    model(values)
    assert [(each.op, each.category, each.dtype) for each in log.events] == [
        ("conv1d", "convolution", torch.bfloat16),
        ("linear", "linear", torch.bfloat16),
        ("relu", "other", torch.bfloat16),
        ("layer_norm", "layer_norm", torch.float32),
        ("softmax", "softmax", torch.float32),
    ]
