import pytest

from mpt.errors import InputError
from tests.support import contrastive, toys
from tests.support.oracle import assert_weights, in_order, job, seeded, sgd, toy

# The last batch of an epoch has two samples, so one share is empty.
UNEQUAL = [
    {"device": "cpu", "micro_batch_size": 2},
    {"device": "cpu", "slowdown": 3},
    {"device": "cpu", "slowdown": 1.5, "micro_batch_size": 3},
]


def own(name, **args):
    return {"target": f"tests.support.contrastive:{name}", "args": args}


def config_of(workers, **sections):
    base = {"model": own("Encoder"), "step": own("embed"), "batch_loss": own("loss")}
    return job(base, {"distributed": {"workers": workers, "policy": "balanced"}}, **sections)


def loss_of(model, batch):
    return contrastive.loss(model, *contrastive.embed(model, batch)["features"])


def one_device(model=None, loss_of=loss_of, batches=None):
    model, losses = model or seeded(contrastive.Encoder), []
    optimizer = sgd(model.parameters())
    for indices in batches or in_order():
        optimizer.zero_grad()
        loss = loss_of(model, toys.points()[indices])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return model, losses


@pytest.mark.parametrize(
    ("workers", "distributed"),
    [
        (1, {}),
        (UNEQUAL, {}),
        (UNEQUAL, {"shared_memory": False, "bucket_cap_mb": 1e-4}),
        (UNEQUAL, {"sharding": "optimizer"}),
        pytest.param(UNEQUAL, {"sharding": "full"}, marks=pytest.mark.long),
    ],
    ids=["alone", "shared-memory", "buckets", "sharded-optimizer", "fully-sharded"],
)
def test_training_and_validation_equal_one_devices(pool, tmp_path, workers, distributed):
    config = config_of(workers, distributed=distributed, data={"val": toy("points", size=29, seed=1)})
    run = pool.train(config, tmp_path / "run")
    model, losses = one_device()
    assert_weights(run.weights(), model)
    assert run.series("loss") == pytest.approx(losses, 1e-4)
    held_out = toys.points(29, seed=1)
    total = sum(len(each) * loss_of(model, held_out[each]).item() for each in in_order(29, epochs=1))
    assert run.metrics["val_loss"] == pytest.approx(total / 29, 1e-4)
    assert run.metrics["val_size"] == pytest.approx(held_out.tensors[0].abs().mean().item(), 1e-5)
    assert not run.notes("coupled-samples")


@pytest.mark.parametrize(("step", "warned"), [("centred_embed", True), ("noisy_embed", False)])
def test_features_that_depend_on_the_pass_are_warned_of(pool, tmp_path, step, warned):
    run = pool.train(config_of(2, step=own(step), train={"steps": 1}), tmp_path / "run")
    assert ["into `batch_loss`" in note["message"] for note in run.notes("coupled-samples")] == [
        True
    ] * warned


def test_the_loss_scale_is_undone_on_workers_of_unlike_precision(pool, tmp_path):
    workers = [UNEQUAL[0] | {"precision": "fp16"}, UNEQUAL[1], {"device": "cpu", "precision": "fp16"}]
    run = pool.train(config_of(workers, precision={"scaler": {"initial_scale": 512}}), tmp_path / "run")
    assert run.progress["scaler"]["loss_scale"] == 512
    assert_weights(run.weights(), one_device()[0], 0.01)


@pytest.mark.parametrize(("micro", "graphs"), [("auto", [1]), (4, [0, 0, 0, 1, 1, 1])])
def test_only_several_passes_take_two_rounds_and_both_draw_alike(pool, tmp_path, micro, graphs):
    config = config_of(
        1,
        model=own("Encoder", dropout=0.5, norm=True),
        step=own("recording_embed", folder=str(tmp_path)),
        train={"steps": 2, "micro_batch_size": micro},
    )
    weights = pool.train(config, tmp_path / "run").weights()
    passes = [line.split() for line in (tmp_path / "passes").read_text().splitlines()]
    assert [int(graph) for graph, _ in passes] == graphs
    assert [drawn for graph, drawn in passes if graph == "0"] == [drawn for _, drawn in passes[3:]]
    assert weights["rest.0.num_batches_tracked"] == 2 * 2 * sum(graphs)  # two steps, and two views


def test_a_worker_that_runs_out_of_memory_takes_the_step_again(pool, tmp_path):
    run = pool.train(config_of(2, step=own("embed", room=2), distributed={"policy": "ddp"}), tmp_path / "run")
    assert run.notes("out-of-memory")
    assert_weights(run.weights(), one_device()[0])


def test_without_a_step_it_gets_the_outputs_and_targets(pool, tmp_path):
    config = job(batch_loss=own("hardest"), train={"steps": 4, "micro_batch_size": 2})
    model, _ = one_device(
        seeded(toys.mlp), lambda m, batch: contrastive.hardest(m, m(batch[0]), batch[1]), in_order()[:4]
    )
    assert_weights(pool.train(config, tmp_path / "run").weights(), model)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"step": own("too_many_rows")}, "a row for each of the 6 samples"),
        ({"step": toy("scaled_step"), "model": toy("mlp")}, 'must return {"features"'),
        ({"batch_loss": None}, "need `batch_loss`"),
        ({"distributed": {"policy": "el-che"}}, "distributed.policy=balanced"),
    ],
)
def test_a_misuse_is_explained(pool, tmp_path, sections, message):
    with pytest.raises(InputError, match=message):
        pool.train(config_of(2, **sections), tmp_path / "run")
