import gzip
import struct

import numpy as np
import pytest
import torch

from mpt.errors import InputError
from tests.support.building import data_of, whole

IMAGES = np.arange(6 * 5 * 5, dtype=np.uint8).reshape(6, 5, 5)
LABELS = np.array([0, 1, 2, 2, 1, 0], np.uint8)
FEATURES = np.linspace(0, 1, 48).reshape(6, 8)


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()


def npz(folder, name="data.npz", **arrays):
    np.savez(folder / name, **arrays)
    return folder / name


def test_idx_images_find_their_labels_and_are_scaled(tmp_path):
    folder = tmp_path / "my images [2]"
    folder.mkdir()
    (folder / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(IMAGES)))
    (folder / "train-labels-idx1-ubyte").write_bytes(idx(LABELS))
    images, labels = whole(data_of(folder / "train-images-idx3-ubyte.gz").train)
    torch.testing.assert_close(images, torch.tensor(IMAGES[:, None] / 255, dtype=torch.float32))
    assert labels.dtype == torch.int64 and labels.tolist() == LABELS.tolist()


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (idx(IMAGES)[:-1], idx(LABELS), "truncated: its header promises 150 bytes"),
        (idx(IMAGES)[:9], idx(LABELS), "truncated inside its header"),
        (gzip.compress(idx(IMAGES), mtime=0)[:-20], idx(LABELS), "gzip data is truncated"),
        (b"<html>Not found", idx(LABELS), "not an IDX file"),
        (idx(IMAGES), idx(LABELS[:5]), "6 inputs but 5 targets"),
        (idx(IMAGES), None, r"Set data\.train\.labels"),
    ],
    ids=range(6),
)
def test_broken_idx_files_are_named(tmp_path, images, labels, message):
    (tmp_path / "images.idx").write_bytes(images)
    if labels:
        (tmp_path / "labels.idx").write_bytes(labels)
    with pytest.raises(InputError, match=rf"images\.idx: .*{message}"):
        data_of(tmp_path / "images.idx")


@pytest.mark.parametrize(
    "labels",
    [
        LABELS,
        LABELS.astype(">f8"),
        LABELS[:, None],
        LABELS.astype(str),
        np.array(["ant", "bee", "cat"])[LABELS],
    ],
)
def test_npz_labels_read_alike_in_any_type(tmp_path, labels):
    inputs, targets = whole(data_of(npz(tmp_path, X=FEATURES, y=labels)).train)
    torch.testing.assert_close(inputs, torch.tensor(FEATURES, dtype=torch.float32))
    assert targets.tolist() == LABELS.tolist()


def test_one_npz_can_hold_both_splits_and_channels_last_images(tmp_path):
    pictures = np.stack([IMAGES, IMAGES // 2, IMAGES // 3], axis=-1)
    file = npz(tmp_path, x_train=pictures, y_train=LABELS, x_test=pictures[:2], y_test=LABELS[:2])
    data = data_of(file, data={"val": {"path": str(file)}})
    assert (data.train.size, data.val.size) == (6, 2)
    assert (whole(data.train)[0][:, 1] * 255).round().tolist() == (IMAGES // 2).tolist()


def test_arrays_can_be_named_and_quantities_stay_quantities(tmp_path):
    source = {"path": str(npz(tmp_path, rooms=FEATURES, price=LABELS - 0.5))}
    with pytest.raises(InputError, match=r"rooms, price.*data\.train\.fields"):
        data_of(source)
    data = data_of(source | {"fields": {"input": "rooms", "target": "price"}}, loss="mse")
    assert whole(data.train)[1].tolist() == (LABELS - 0.5).tolist()


@pytest.mark.parametrize("wrong", [-1, 0.5, 10**6, float("nan")])
def test_a_label_that_is_no_class_is_refused_with_its_sample(tmp_path, wrong):
    with pytest.raises(InputError, match=r"data\.npz, sample 4: the label .* is out of range"):
        data_of(npz(tmp_path, x=FEATURES, y=np.array([0, 1, 2, 1, wrong, 0])))


def test_labels_from_one_get_a_warning_and_unknown_validation_labels_an_error(tmp_path):
    (note,) = data_of(npz(tmp_path, x=FEATURES, y=LABELS + 1)).notes
    assert "no training sample has 0" in note.message
    val = {"path": str(npz(tmp_path, "val.npz", x=FEATURES, y=LABELS + 1))}
    with pytest.raises(InputError, match=r'val\.npz, sample 2: the label "3" is not among the 3 classes'):
        data_of(npz(tmp_path, x=FEATURES, y=LABELS), data={"val": val})


def test_an_npz_cut_anywhere_is_refused(tmp_path):
    file = npz(tmp_path, x=FEATURES, y=LABELS)
    content = file.read_bytes()
    for length in range(0, len(content), 97):
        file.write_bytes(content[:length])
        with pytest.raises(InputError, match="truncated"):
            data_of(file)


def test_objects_are_never_unpickled(tmp_path):
    with pytest.raises(InputError, match="does not unpickle"):
        data_of(npz(tmp_path, x=np.array([{}, {}]), y=LABELS[:2]))


def test_collate_sees_the_samples_of_a_file(tmp_path):
    data = data_of(npz(tmp_path, x=FEATURES, y=LABELS), data={"collate": "tests.support.user_data:as_list"})
    assert [(tuple(x.shape), int(y)) for x, y in whole(data.train)] == [((8,), label) for label in LABELS]


def test_float_images_are_given_channels_first(tmp_path):
    images = np.random.default_rng(0).random((6, 5, 7, 3), np.float32)
    assert (
        whole(data_of(npz(tmp_path, x=images, y=LABELS)).train)[0][:, 2].tolist() == images[..., 2].tolist()
    )


def test_labels_that_cannot_be_learnt_are_refused(tmp_path):
    with pytest.raises(InputError, match="sample 2: bce needs targets from 0 to 1"):
        data_of(npz(tmp_path, x=FEATURES, y=LABELS), loss="bce")
    with pytest.raises(InputError, match="needs two classes"):
        data_of(npz(tmp_path, x=FEATURES, y=0 * LABELS))
