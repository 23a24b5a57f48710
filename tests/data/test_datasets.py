import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset, random_split

from mpt.data.batches import map_tensors
from mpt.data.datasets.collate import PadTokens, stack
from mpt.data.datasets.from_targets import source_of
from mpt.errors import InputError
from tests.support import user_data
from tests.support.building import data_of, whole

USER = "tests.support.user_data"
POINTS = "tests.support.toys:points"


def source(dataset, seed=0):
    return source_of(dataset, stack, "data.train", seed, batch_size=2)


def fetch(source, indices, epoch=0):
    return source.fetch(np.array(indices), epoch)


@pytest.mark.parametrize("generator", ["torch", "python", "numpy"])
def test_a_samples_draws_depend_on_seed_epoch_and_index_alone(generator):
    def drawn(indices, epoch=0, seed=0):
        return fetch(source(user_data.Augmented(generator, 4), seed), indices, epoch)[0].tolist()

    together = drawn([3, 4, 5, 6])
    assert together == [drawn([index])[0] for index in (3, 4, 5, 6)]
    assert len({*together, *drawn([4, 5, 6], epoch=1), *drawn([4, 5, 6], seed=1)}) == 10


@pytest.mark.parametrize(
    "dataset", [user_data.Augmented("torch"), user_data.Augmented("numpy"), user_data.Shuffled()]
)
def test_fetching_leaves_the_models_random_numbers_alone(dataset):
    def draws(between):
        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        between()
        return torch.rand(()).item(), random.random(), np.random.rand()

    assert draws(lambda: fetch(source(dataset), [0, 1])) == draws(lambda: None)


def test_tensor_datasets_and_their_splits_give_what_a_dataloader_gives():
    part, _ = random_split(TensorDataset(torch.randn(10, 3), torch.arange(10)), [7, 3])
    assert source(part).in_memory
    torch.testing.assert_close(whole(source(part)), next(iter(DataLoader(part, batch_size=7))))


def test_a_subclass_of_tensor_dataset_keeps_its_getitem():
    class Doubled(TensorDataset):
        def __getitem__(self, index):
            return 2 * self.tensors[0][index]

    assert whole(source(Doubled(torch.arange(3)))).tolist() == [0, 2, 4]


def test_nested_samples_keep_their_structure():
    batch = map_tensors(torch.neg, fetch(data_of(f"{USER}:nested").train, [4, 1]))
    assert batch["name"] == ["n4", "n1"]
    assert (batch["x"]["box"].low.tolist(), batch["x"]["box"].high.tolist()) == ([-4, -1], [-4.5, -1.5])


def test_a_hugging_face_dataset_gives_tensors_with_the_batch_first():
    pytest.importorskip("datasets")
    batch = fetch(data_of(f"{USER}:table").train, [5, 0, 1])
    assert batch["features"].tolist() == [[5, 1.5], [0, 1.5], [1, 1.5]]
    assert batch["label"].tolist() == [2, 0, 1]


def test_val_fraction_holds_out_the_same_samples_for_every_seed():
    splits = [data_of(f"{USER}:Augmented", data={"val_fraction": 0.25}, seed=seed) for seed in (0, 1)]
    kept, held = (whole(part)[1].tolist() for part in (splits[0].train, splits[0].val))
    assert len(held) == 3 and kept == sorted(set(range(12)) - set(held))
    assert whole(splits[1].val)[1].tolist() == held


def test_validation_has_its_own_collate_or_else_the_training_one():
    keys = {"val_fraction": 0.2, "collate": f"{USER}:count"}
    assert whole(data_of(POINTS, data=keys).val) == 10
    data = data_of(POINTS, data=keys | {"val_collate": f"{USER}:as_list"})
    assert (whole(data.train), len(whole(data.val))) == (40, 10)


@pytest.mark.parametrize("dataset", [TensorDataset(torch.ones(10), torch.arange(10)), user_data.Shuffled()])
@pytest.mark.parametrize("workers", [1, 3, 12])
def test_validation_gives_each_sample_once(dataset, workers):
    batches = [pair for rank in range(workers) for pair in source(dataset).one_pass(3, rank, workers)]
    assert sorted(torch.cat([batch[1] for batch, _ in batches]).tolist()) == list(range(10))
    assert all(count == len(batch[1]) for batch, count in batches)


def test_a_stream_has_one_sample_at_each_position_however_it_is_reached():
    values, numbers = fetch(source(user_data.Shuffled()), range(30))
    assert all(sorted(lap) == list(range(10)) for lap in numbers.view(3, 10).tolist())
    assert numbers[:10].tolist() != numbers[10:20].tolist()
    skipping = source(user_data.Shuffled())
    for positions in ([2, 3], [9, 10, 11], [9], [28, 29], [0, 1]):
        torch.rand(3)
        assert torch.equal(fetch(skipping, positions)[0], values[positions])


def test_a_stream_is_not_read_again_for_a_recent_batch():
    class Counted(user_data.Shuffled):
        laps = 0

        def __iter__(self):
            self.laps += 1
            return super().__iter__()

    stream = source(dataset := Counted())
    for positions in ([0, 1], [4, 5], [0, 1], [6, 7]):
        fetch(stream, positions)
    assert dataset.laps == 1


def test_the_fingerprint_follows_the_content():
    first, again, other = (data_of({"target": POINTS, "args": {"seed": s}}).fingerprint for s in (0, 0, 1))
    assert first == again != other


@pytest.mark.parametrize(
    ("train", "keys", "message"),
    [
        ("builtins:list", {}, "the dataset is empty"),
        ("builtins:int", {}, "must return a Dataset"),
        ({"target": f"{USER}:Faulty", "args": {"at": 0}}, {}, r"(?s)user_data.py.*1 / \(index"),
        (f"{USER}:Shuffled", {"data": {"val_fraction": 0.1}}, "cannot split a stream"),
        (f"{USER}:Shuffled", {"steps": None}, "Set train.steps"),
        (POINTS, {"data": {"val_fraction": 0.999}}, "leaves none to train on"),
        (POINTS, {"data": {"max_length": 8}}, "data.max_length does nothing"),
    ],
)
def test_unusable_data_is_refused(train, keys, message):
    with pytest.raises(InputError, match=message):
        data_of(train, **keys)


def test_loaders_iterators_and_ragged_samples_get_advice():
    with pytest.raises(InputError, match="Return its dataset"):
        source(DataLoader([1]))
    with pytest.raises(InputError, match="only once"):
        source(iter([1]))
    with pytest.raises(InputError, match=r"set data\.collate"):
        whole(source([torch.ones(1), torch.ones(2)]))


def test_padding_applies_loss_masks_and_keeps_other_fields_for_a_step():
    samples = [{"input_ids": [5, 6, 7][:n], "completion_mask": [0, 1, 1][:n], "id": "x"} for n in (3, 2)]
    batch = PadTokens(0, own_step=False)(samples)
    assert batch["labels"].tolist() == [[-100, 6, 7], [-100, 6, -100]]
    assert set(batch) == {"input_ids", "attention_mask", "labels"}
    assert PadTokens(0, own_step=True)(samples)["id"] == ["x", "x"]


@pytest.mark.parametrize("named", [False, True])
def test_copies_in_a_list_stay_on_one_side_of_val_fraction(named):
    source = {"target": "tests.support.toys:listed_twice", "args": {"named": named}}
    data = data_of(source, data={"val_fraction": 0.25})
    assert data.val.size == 10 and not set(data.val.indices % 20) & set(data.train.indices % 20)
