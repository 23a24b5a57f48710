"""Muon, and a target that returns a list, against torch's own optimizers in a plain loop."""

from types import SimpleNamespace

import pytest
import torch
from safetensors import safe_open
from torch import nn

from mpt.checkpoint.store import newest_whole
from mpt.errors import InputError
from mpt.optim.muon import hidden_matrices
from mpt.runs.folder import RunFolder
from tests.support import optim_toys, toys
from tests.support.oracle import assert_weights, job, plain_loop, seeded

DEEP = {"target": "tests.support.optim_toys:deep"}
MUON = {"name": "muon", "lr": 0.01}
TWO = {"target": "tests.support.optim_toys:two_optimizers"}
ALONE = {"workers": 1}
THREE = {"workers": [{"device": "cpu", "micro_batch_size": size} for size in (2, 3, 12)]}
# Muon orthogonalises in bf16, so a gradient's last bit can move an update by a part in a hundred.
MUON_TOLERANCE = 1e-3


def trained(*optimizers):
    def each(method):
        return lambda: [getattr(optimizer, method)() for optimizer in optimizers]

    return SimpleNamespace(step=each("step"), zero_grad=each("zero_grad"))


def oracle(kind):
    model = seeded(optim_toys.deep)
    hidden = [model[0].weight, model[2].weight]
    rest = [parameter for parameter in model.parameters() if all(parameter is not each for each in hidden)]
    optimizers = optim_toys.two_optimizers([{"params": list(model.parameters())}])
    if kind is MUON:
        muon = torch.optim.Muon(hidden, lr=0.01, adjust_lr_fn="match_rms_adamw")
        optimizers = [muon, torch.optim.AdamW(rest, lr=0.01)]
    plain_loop(model, toys.points(), optimizer=trained(*optimizers))
    return model


@pytest.mark.parametrize(
    ("optimizer", "distributed", "tolerance"),
    [
        (MUON, ALONE, 1e-5),
        (MUON, THREE, MUON_TOLERANCE),
        (MUON, THREE | {"sharding": "optimizer"}, MUON_TOLERANCE),
        (TWO, THREE, 1e-5),
        (TWO, THREE | {"sharding": "optimizer"}, 1e-5),
    ],
    ids=["muon", "muon-on-three", "muon-sharded", "list", "list-sharded"],
)
def test_it_gives_the_plain_loops_weights_and_resumes_exactly(
    pool, tmp_path, optimizer, distributed, tolerance
):
    config = job(model=DEEP, optimizer=optimizer, distributed=distributed)
    whole = pool.train(config, tmp_path / "whole")
    assert_weights(whole.weights(), oracle(optimizer), tolerance)
    pool.train(config, tmp_path / "parts", stop_after=4)
    resumed = pool.train(config, tmp_path / "parts", resume=True)
    assert resumed.events("started")[-1]["step"] == 4
    assert_weights(resumed.weights(), whole.weights(), tolerance=0)


def test_a_sharded_checkpoint_holds_whole_tensors_and_resumes_on_one_worker(pool, tmp_path):
    sharded = job(model=DEEP, optimizer=TWO, distributed=THREE | {"sharding": "optimizer"})
    pool.train(sharded, tmp_path / "run", stop_after=4)
    checkpoint = newest_whole(RunFolder(tmp_path / "run").checkpoints)[0]
    with safe_open(checkpoint / "optimizer.safetensors", "pt") as saved:
        assert saved.get_tensor("2.weight.square_avg").shape == (24, 16)
    resumed = pool.train(job(model=DEEP, optimizer=TWO, distributed=ALONE), tmp_path / "run", resume=True)
    assert_weights(resumed.weights(), oracle(TWO))


def test_groups_move_matrices_between_muon_and_adamw_and_set_their_options(pool, tmp_path):
    groups = [{"match": "0.*", "muon": False, "lr_scale": 0.5}, {"match": "4.weight", "muon": True}]
    optimizer = MUON | {"groups": groups, "adjust_lr_fn": "original", "momentum": 0.8, "weight_decay": 0.2}
    schedule = {"name": "linear"}
    run = pool.train(
        job(model=DEEP, optimizer=optimizer, schedule=schedule, distributed=ALONE), tmp_path / "run"
    )

    model = seeded(optim_toys.deep)
    muon = torch.optim.Muon([model[2].weight, model[4].weight], lr=0.01, momentum=0.8, weight_decay=0.2)
    rest = [{"params": model[0].parameters(), "lr": 0.005}, {"params": [model[2].bias, model[4].bias]}]
    adamw = torch.optim.AdamW(rest, lr=0.01, weight_decay=0.2)
    decays = [torch.optim.lr_scheduler.LambdaLR(each, lambda step: 1 - step / 10) for each in (muon, adamw)]
    plain_loop(
        model, toys.points(), optimizer=trained(muon, adamw), after_step=lambda: [d.step() for d in decays]
    )
    assert_weights(run.weights(), model)
    assert "2 matrices" in run.notes("muon")[0]["message"]


def test_embeddings_and_the_output_layer_are_not_hidden():
    model = toys.Language(tied=True)
    model.pos_embed = nn.Parameter(torch.zeros(4, 6))
    assert hidden_matrices(model) == hidden_matrices(toys.Language()) == {"mix.weight"}


@pytest.mark.parametrize(
    ("model", "optimizer", "said"),
    [
        (DEEP, TWO | {"args": {"leave_out": 1}}, "none of them has 0.bias"),
        (DEEP, TWO | {"args": {"share": True}}, "0.weight is in two"),
        (DEEP, MUON | {"groups": [{"muon": False}]}, "no hidden matrix"),
    ],
    ids=["left-out", "in-two", "nothing-for-muon"],
)
def test_weights_that_would_be_stepped_twice_or_never_are_refused(pool, tmp_path, model, optimizer, said):
    with pytest.raises(InputError, match=said):
        pool.train(job(model=model, optimizer=optimizer, distributed=ALONE), tmp_path / "run")
