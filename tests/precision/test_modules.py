import copy

import pytest
import torch
from torch import nn

from mpt.config import PrecisionConfig
from mpt.errors import InputError
from mpt.precision.master import MasterWeights
from mpt.precision.mode import Precision
from mpt.precision.modules import checkpoint_modules, fp32_parameters, keep_fp32
from mpt.precision.probe import Probe
from mpt.precision.replay import run_pass

FP16 = Precision("fp16", "cpu")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Linear(32, 8)

    def forward(self, values, *, gain):
        return values + gain * self.down(nn.functional.dropout(self.norm(self.up(values)).softmax(-1), 0.2))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(8, 2)

    def forward(self, values):
        for block in (*self.blocks, self.blocks[0]):
            values = block(values, gain=torch.tensor(2.0))
        return self.head(values)


def forward_of(model):
    def forward():
        torch.manual_seed(0)
        return model(torch.randn(64, 8)).float().square().mean()

    return forward


@pytest.mark.parametrize("weights", [torch.float32, torch.float16])
def test_an_fp32_module_is_exact_between_half_neighbours(weights):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)).to(weights)
    keep_fp32(model, ["1"])
    with FP16.forward():
        hidden = model[0](torch.randn(2, 4))
        kept = model[1](hidden)
        assert (hidden.dtype, model[2](kept).dtype) == (torch.float16, torch.float16)
    assert kept.equal(torch.addmm(model[1].bias, hidden.float(), model[1].weight.T))


def test_a_container_stands_for_its_members_and_a_copy_runs_its_own_weights():
    model = Net()
    names = list(model.state_dict())
    keep_fp32(model, ["blocks"])
    checkpoint_modules(model, ["head"])
    twin = copy.deepcopy(model)
    assert list(model.state_dict()) == names
    with FP16.forward():
        assert twin.blocks[1](torch.ones(2, 8).half(), gain=1).dtype == torch.float32
    forward_of(twin)().backward()
    assert all(each.grad is None for each in model.parameters())
    assert all(each.grad is not None for each in twin.parameters())


def test_norms_and_fp32_modules_keep_fp32_weights_under_every_tied_name():
    class HomeMadeRMSNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(4))

    model = nn.Sequential(nn.Embedding(4, 4), HomeMadeRMSNorm(), nn.Linear(4, 4), nn.Linear(4, 4, bias=False))
    model[3].weight = model[0].weight
    assert fp32_parameters(model, []) == {"1.weight"}
    assert fp32_parameters(model, ["3"]) == {"0.weight", "1.weight", "3.weight"}


@pytest.mark.parametrize("name", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("globs", [True, ["blocks.*"]])
def test_checkpointing_saves_memory_and_changes_no_gradient_or_statistic(name, globs):
    plain, precision = Net(), Precision(name, "cpu")
    recomputed = copy.deepcopy(plain)
    checkpoint_modules(recomputed, globs)
    for model in (plain, recomputed):
        run_pass(forward_of(model), precision, scale=128)
    torch.testing.assert_close(recomputed.state_dict(), plain.state_dict(), rtol=0, atol=0)
    for ours, theirs in zip(recomputed.parameters(), plain.parameters(), strict=True):
        assert ours.grad.equal(theirs.grad)
    probes = (
        Probe(model, forward_of(model), precision.device, PrecisionConfig()) for model in (recomputed, plain)
    )
    kept = [probe.saved_bytes(precision.name) for probe in probes]
    assert kept[0] * 3 < kept[1]


def test_recomputation_needs_no_context_around_backward():
    plain = Net()
    recomputed = copy.deepcopy(plain)
    checkpoint_modules(recomputed, True)
    for model in (plain, recomputed):
        with FP16.forward():
            loss = forward_of(model)()
        loss.backward()
    torch.testing.assert_close(recomputed.blocks[0].up.weight.grad, plain.blocks[0].up.weight.grad)


def test_settings_that_match_nothing_are_refused():
    with pytest.raises(InputError, match=r'fp32_modules: "haed" matches nothing.*head'):
        keep_fp32(Net(), ["haed"])
    with pytest.raises(InputError, match="name the modules"):
        checkpoint_modules(Block(), True)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_everything_compiles_into_one_graph(backend):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8), nn.Softmax(-1))
    keep_fp32(model, ["0"])
    checkpoint_modules(model, ["1"])
    values, graphs = torch.randn(4, 8), []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    def run(module):
        with FP16.forward():
            output = module(values)
        with FP16.backward():
            return output, torch.autograd.grad(output[0, 0], model[0].weight)

    compiled = torch.compile(model, backend=counting, fullgraph=True)
    for _ in range(2):
        torch.testing.assert_close(run(compiled), run(model), atol=1e-3, rtol=1e-2)
    assert len(graphs) == 1


def test_the_compiler_leaves_mpts_own_rules_alone_in_code_that_it_skips():
    graphs = []

    @torch.compiler.disable(recursive=False)
    def skipped(values):
        return (values @ values).softmax(-1)

    compiled = torch.compile(
        lambda values: skipped(values), backend=lambda graph, _: graphs.append(graph) or graph
    )
    with FP16.forward():
        assert compiled(torch.ones(2, 2)).dtype == torch.float32
    assert graphs == []


def test_adopted_and_folded_passes_may_alternate_while_a_weight_is_frozen_and_thawed():
    model, inputs = nn.Linear(3, 2), torch.randn(4, 3)
    expected = torch.autograd.grad(model(inputs).square().sum(), list(model.parameters()))
    masters = MasterWeights(model, torch.float32)
    for factor, frozen in (1.0, False), (0.5, True), (0.5, False), (1.0, False):
        model.bias.requires_grad_(not frozen)
        masters.zero_grad()
        masters.expect(factor, adopt=True)
        model(inputs).square().sum().backward()
        masters.collect()
        weight, bias = (factor * gradient for gradient in expected)
        torch.testing.assert_close(masters.gradients(), [weight, None if frozen else bias])
        assert all(parameter.grad is None for parameter in model.parameters())
