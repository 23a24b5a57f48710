"""Copies stay on one side of `val_fraction`, in packed text and in a user's own data set too."""

import collections
import functools
import random

import numpy as np
import pytest
import torch
from PIL import Image

from mpt.data.datasets import sample_marks
from tests.support import tiny_hf
from tests.support.building import data_of, whole
from tests.support.formats import save_jsonl

GPT = {"name": "gpt"}
HEADING = "Below is a question about tides, and then its answer."


def line(number):
    return f"<{number:04}:{'ab' * (4 + number % 5)}>"


def split(source, fraction=0.2, **data):
    return data_of(source, model=GPT, data={"val_fraction": fraction, "max_length": 64, **data})


def text_of(source):
    """The bytes that the samples are trained to predict, in a row."""
    targets = whole(source)[1].flatten()
    return bytes(targets[targets >= 0].tolist()).decode()


def found_in(source, count):
    text = text_of(source)
    return collections.Counter({n: text.count(line(n)) for n in range(count) if line(n) in text})


def written(folder, lines, name="a.txt"):
    (folder / name).write_text("".join(f"{each}\n" for each in lines))
    return {"path": str(folder / name)}


@pytest.mark.parametrize("pack", [True, "apart"])
@pytest.mark.parametrize("seed", range(3))
def test_packed_records_are_split_as_unpacked_ones_are_and_none_is_lost(tmp_path, pack, seed):
    numbers = random.Random(seed).choices(range(100), k=250)
    save_jsonl(tmp_path / "a.jsonl", [{"text": f" {line(n)}"} for n in numbers])
    packed, plain = (split({"path": str(tmp_path / "a.jsonl"), "pack": each}) for each in (pack, False))
    assert found_in(packed.val, 100) == found_in(plain.val, 100)
    assert found_in(packed.train, 100) + found_in(packed.val, 100) == collections.Counter(numbers)
    assert not found_in(packed.train, 100) & found_in(packed.val, 100)
    assert found_in(packed.val, 100).total() == pytest.approx(50, abs=4)
    if pack == "apart":
        assert not any(b">\0 " in bytes(row.tolist()) for row in whole(packed.train)[0])


@pytest.mark.parametrize("order", ["twice", "shuffled", "few", "two files", "two sources"])
def test_repeated_lines_of_plain_text_stay_on_one_side(tmp_path, order):
    numbers = list(range(20)) * 30 if order == "few" else list(range(300)) * 2
    if order == "shuffled":
        random.Random(0).shuffle(numbers)
    lines = list(map(line, numbers))
    source = written(tmp_path, lines)
    if order.startswith("two "):
        source = [written(tmp_path, lines[:300]), written(tmp_path, lines[300:], "b.txt")]
        source = {"path": str(tmp_path)} if order == "two files" else source
    data = split(source)
    train, val = found_in(data.train, 300), found_in(data.val, 300)
    assert not train & val
    assert val.total() == pytest.approx(120, rel=0.15)
    assert (train + val).total() >= 596  # the first byte of each side of a source is predicted by none
    if order == "twice":  # the text is held out in stretches, and not line by line
        assert sum(number + 1 in val for number in val) > len(val) / 2


def test_running_text_with_a_few_copies_keeps_its_samples(tmp_path):
    source = written(tmp_path, map(line, [*range(400), *range(100, 160)]))
    data, plain = split(source), split(source, reading={"copies": "apart"})
    assert found_in(plain.train, 400) & found_in(plain.val, 400)
    assert not found_in(data.train, 400) & found_in(data.val, 400)
    assert data.val.size == plain.val.size
    assert torch.equal(whole(data.train.whole)[0], whole(plain.train.whole)[0])


def test_text_without_copies_is_split_by_its_samples_whatever_its_headings(tmp_path):
    source = written(tmp_path, (f"{HEADING}\n\nQ:\n{line(n)}" for n in range(200)))
    data = split(source)
    size = data.train.size + data.val.size
    assert data.val.indices.tolist() == sorted(np.random.RandomState(0).permutation(size)[: round(size / 5)])


def test_a_heading_stays_with_each_text_that_has_it(tmp_path):
    data = split(written(tmp_path, (f"{line(n % 100)}\n{HEADING}" for n in range(200))))
    assert not found_in(data.train, 100) & found_in(data.val, 100)
    for text in text_of(data.train), text_of(data.val):
        assert text.count(f">\n{HEADING}\n") == text.count(">") > 0


def test_a_long_record_and_its_copy_are_held_out_in_the_same_parts(tmp_path):
    save_jsonl(tmp_path / "a.jsonl", [{"text": "".join(map(line, range(400)))}] * 2)
    data = split({"path": str(tmp_path / "a.jsonl"), "pack": True})
    assert not found_in(data.train, 400) & found_in(data.val, 400)
    assert data.val.size / data.train.size == pytest.approx(0.25, rel=0.2)


def test_copies_across_a_packed_and_an_unpacked_source_with_a_collate_for_each_side(tmp_path):
    save_jsonl(tmp_path / "a.jsonl", [{"text": f" {line(n)}"} for n in range(100)])
    sources = [{"path": str(tmp_path / "a.jsonl"), "pack": pack} for pack in (True, False)]
    for data in split(sources), split(sources, val_collate=f"{__name__}:padded"):
        assert set(found_in(data.val, 100).values()) == set(found_in(data.train, 100).values()) == {2}


def padded(samples):
    return [torch.nn.utils.rnn.pad_sequence(each, True, -100) for each in zip(*samples, strict=True)]


def test_lines_are_found_among_a_tokenizers_tokens(tmp_path):
    gpt = tiny_hf.save_gpt(tmp_path / "gpt")
    numbers = random.Random(0).choices(range(100), k=300)
    data = data_of(
        written(tmp_path, map(line, numbers)), model={"hf": gpt}, data={"val_fraction": 0.2, "max_length": 64}
    )
    sides = []
    for labels in whole(data.train)["labels"], whole(data.val)["labels"]:
        text = data.pretrained.tokenizer.decode(labels[labels >= 0])
        sides.append({n for n in numbers if line(n) in text})
    assert sides[0] | sides[1] == set(numbers) and sides[1] and not sides[0] & sides[1]


def test_packed_validation_text_that_repeats_the_training_text_gets_a_warning(tmp_path):
    train = written(tmp_path, map(line, range(100)))
    for first, wanted in (90, ["10 of 21 validation records or lines"]), (100, []):
        val = written(tmp_path, [*map(line, range(first, first + 21))], f"{first}.txt")
        notes = data_of(train, model=GPT, data={"val": val}).notes
        assert [note.message[:36] for note in notes if note.code == "validation-copies"] == wanted


class Twice(torch.utils.data.Dataset):
    """Each of 20 inputs comes twice."""

    def __init__(self, form="pair", size=40):
        self.form, self.size, self.generator = form, size, np.random.default_rng(0)
        self.inputs = torch.rand(20, 8, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        x = self.inputs[index % 20]
        if self.form == "augmented":
            return x + torch.randn(8) * random.random(), index % 3
        if self.form == "own generator":
            return x + self.generator.random(), index % 3
        if self.form == "unseeded":
            return x * np.random.default_rng().choice([-1, 1]), index % 3
        if self.form == "with a path":
            return x, index % 3, f"My Photos/{index}.png"
        if self.form == "generated":
            return torch.randn(8) + index % 4, index % 4
        if self.form == "image":
            return Image.fromarray((x * 255).byte().view(2, 4).numpy()), "cat"
        if self.form == "damaged" and index == 7:
            raise OSError("this file cannot be read")
        return (
            {"image_id": index, "x": x.numpy(), "label": index % 3}
            if self.form == "named"
            else (x, index % 3)
        )


def in_a_subset():
    return torch.utils.data.Subset(torch.utils.data.ConcatDataset([Twice()]), range(40))


def held_out(target="Twice", **args):
    return data_of({"target": f"{__name__}:{target}", "args": args}, data={"val_fraction": 0.25}).val.indices


@pytest.mark.parametrize(
    "form", ["pair", "named", "augmented", "image", "damaged", "own generator", "with a path"]
)
def test_copies_in_a_users_own_class_stay_on_one_side(form):
    held = set(held_out(form=form).tolist()) - {7, 27}
    assert len(held) >= 8 and held == {(index + 20) % 40 for index in held}


def test_copies_are_found_through_torchs_wrappers():
    assert held_out("in_a_subset").tolist() == held_out().tolist()


def test_samples_that_are_made_from_random_numbers_are_not_held_out_by_class():
    assert held_out(form="generated").tolist() == sorted(np.random.RandomState(0).permutation(40)[:10])


def test_a_slow_data_set_is_read_once_and_again_if_it_has_changed(monkeypatch, tmp_path):
    monkeypatch.setenv("MPT_SCRATCH", str(tmp_path))
    monkeypatch.setattr(sample_marks, "CACHED_SECONDS", 0.0)
    monkeypatch.setattr(sample_marks, "PROBES", 4)
    reads, read = [], Twice.__getitem__
    monkeypatch.setattr(Twice, "__getitem__", lambda self, index: reads.append(index) or read(self, index))
    dataset = Twice()
    first = sample_marks.mark_samples(dataset)
    assert (sample_marks.mark_samples(dataset) == first).all() and len(reads) == 2 * 4 + 40 + 16 + 2 * 4
    dataset.inputs += 1
    assert not (sample_marks.mark_samples(dataset) == first).any()


@pytest.mark.parametrize("in_a_worker", [False, True])
def test_the_next_start_finds_a_new_copy_in_a_slow_data_set(monkeypatch, tmp_path_factory, in_a_worker):
    monkeypatch.setattr(sample_marks, "CACHED_SECONDS", 0.0)
    monkeypatch.setattr(sample_marks, "PROBES", 4)

    def different_inputs():
        if in_a_worker:
            monkeypatch.setenv("MPT_SCRATCH", str(tmp_path_factory.mktemp("start")))
        return len(set(sample_marks.mark_samples(dataset)))

    dataset = Twice()
    assert different_inputs() == 20
    dataset.inputs[2] = dataset.inputs[1]  # neither is a probe
    assert different_inputs() == 19


def test_an_input_that_is_augmented_many_times_stays_on_one_side():
    held = held_out(form="augmented", size=160)
    assert set(collections.Counter((held % 20).tolist()).values()) == {8}


def test_a_generator_that_cannot_be_seeded_does_not_move_the_split():
    data = data_of({"target": f"{__name__}:Twice", "args": {"form": "unseeded"}}, data={"val_fraction": 0.25})
    assert data.val.indices.tolist() == sorted(np.random.RandomState(0).permutation(40)[:10])
    assert "cannot tell copies" in data.notes[-1].message


@functools.cache
def drawn_once(index):
    return torch.randn(8)


class Cached(torch.utils.data.Dataset):
    def __len__(self):
        return 200

    def __getitem__(self, index):
        return drawn_once(index) + torch.rand(()) * 1e-6, 0


def test_a_data_set_that_caches_what_it_draws_keeps_its_different_samples():
    held_out("Cached")
    assert len({drawn_once(index)[0].item() for index in range(200)}) == 200


def test_a_sentence_is_a_copy_even_beside_far_longer_lines(tmp_path):
    lines = [f"{line(n)} {'x' * 400}" for n in range(100, 300)]
    lines += [f"{line(n)} {'y' * 50}" for n in range(100)] * 4
    data = split(written(tmp_path, lines))
    assert not found_in(data.train, 100) & found_in(data.val, 100)


def test_code_that_repeats_a_line_in_every_sample_stays_as_it_is(tmp_path):
    lines = [line(n // 2 % 400) if n % 16 == 0 else line(1000 + n) for n in range(1600)]
    data = split(written(tmp_path, lines), max_length=640)
    plain = split(written(tmp_path, lines), max_length=640, reading={"copies": "apart"})
    assert text_of(data.train) == text_of(plain.train)


def test_an_id_that_is_an_input_tells_samples_apart():
    genres = torch.ones(2)
    for form in lambda n: {"user_id": n, "genres": genres, "label": 0}, lambda n: (genres, n, 0):
        assert len(set(sample_marks.mark_samples(list(map(form, range(20)))))) == 20
