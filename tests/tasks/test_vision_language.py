"""Conversations with pictures, against transformers' own processors and models."""

import base64
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from mpt.errors import InputError
from mpt.memory.forecast import forecast
from mpt.memory.samples import longest_batches
from mpt.tasks.prediction import Sampling
from mpt.tasks.trained import load_trained
from tests.support import fine_tunes, tiny_hf, tiny_vlms
from tests.support.building import configure, data_of, everything_of, whole
from tests.support.tiny_hf import write_records

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

WORDS = tiny_hf.sentences(120)
PICTURE = {"type": "image"}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return {name: tiny_vlms.save_vlm(name, tmp_path_factory.mktemp(name)) for name in tiny_vlms.FAMILIES}


def text(words):
    return {"type": "text", "text": words}


def turn(role, *parts):
    return {"role": role, "content": [text(part) if isinstance(part, str) else part for part in parts]}


def conversations(folder, count):
    """The first has no picture, the second has one, and the third has one in each of its two rounds."""
    records = []
    for at in range(count):
        images = [tiny_vlms.save_picture(folder / f"{at}-{n}.png", at + n) for n in range(at % 3)]
        question, answer, more, last = WORDS[4 * at : 4 * at + 4]
        turns = [turn("user", *[PICTURE] * bool(images), question), turn("assistant", answer)]
        turns += [turn("user", more + "\n", PICTURE), turn("assistant", last)] * (len(images) > 1)
        records.append({"messages": turns, "images": images})
    return records


def processed(processor, folder, record, turns=None, **options):
    paths = (str(folder / name) for name in record["images"])
    messages = [
        turn(each["role"], *(p | {"path": next(paths)} if p == PICTURE else p for p in each["content"]))
        for each in record["messages"][:turns]
    ]
    return processor.apply_chat_template(
        messages, tokenize=True, return_dict=True, return_tensors="pt", **options
    )


def own_loss(model, processor, folder, records):
    """The mean over all answers' tokens, of the model's loss on each record alone."""
    total = counted = 0
    for record in records:
        inputs = processed(processor, folder, record)
        labels = torch.full_like(inputs["input_ids"], -100)
        for at in range(1, len(record["messages"]), 2):
            start = processed(processor, folder, record, at, add_generation_prompt=True)["input_ids"].shape[1]
            end = processed(processor, folder, record, at + 1)["input_ids"].shape[1]
            labels[:, start:end] = inputs["input_ids"][:, start:end]
        count = (labels != -100).sum()
        total, counted = total + model(**inputs, labels=labels).loss * count, counted + count
    return total / counted


@fine_tunes.IN_FULL_AND_WITH_LORA
@pytest.mark.parametrize("family", tiny_vlms.FAMILIES)
def test_a_run_and_its_export_follow_transformers(pool, tmp_path, bases, family, lora):
    base, records = bases[family], conversations(tmp_path, 27)
    lora = lora and lora | {"targets": ["q_proj", "v_proj"]}
    job = fine_tunes.records_job(tmp_path, {"hf": base, "lora": lora}, records[:24], records[24:])
    run = pool.train(job, tmp_path / "run")
    processor = transformers.AutoProcessor.from_pretrained(base)
    load = transformers.AutoModelForImageTextToText.from_pretrained
    torch.manual_seed(0)
    model = load(base).train()
    if lora:
        targets = r".*(language|text)_model.*[qv]_proj"
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=8, target_modules=targets))
    expected = fine_tunes.plain_losses(
        model, lambda some: own_loss(model, processor, tmp_path, some), records
    )
    assert run.series("loss") == pytest.approx(expected, abs=1e-4)
    assert all("the chunked head" in each["fast_path"] for each in run.events("started")[0]["workers"])

    out = fine_tunes.export(run, tmp_path / "out")
    model = peft.PeftModel.from_pretrained(load(base), out) if lora else load(out)
    processor = transformers.AutoProcessor.from_pretrained(out)
    held_out = own_loss(model, processor, tmp_path, records[24:]).item()
    assert run.metrics["val_loss"] == pytest.approx(held_out, abs=1e-4)
    assert {"val_perplexity", "val_accuracy"} <= set(run.metrics)
    assert len(run.events("answered")[-1]["answers"]) == 3

    trained = load_trained(run.folder)
    for record in records[24:]:
        prompt = processed(processor, tmp_path, record, -1, add_generation_prompt=True)
        written = model.generate(**prompt, max_new_tokens=6, do_sample=False)[
            0, prompt["input_ids"].shape[1] :
        ]
        asked = record | {"images": [str(tmp_path / name) for name in record["images"]]}
        [found] = trained.task.predict(trained.model, [asked], Sampling(6))
        assert found["prediction"] == processor.decode(written).removesuffix("<eos>")


def layouts(file):
    """One conversation, as each tool writes it."""
    url = "data:image/png;base64," + base64.b64encode(file.read_bytes()).decode()
    name, answer = file.name, {"role": "assistant", "content": "a cat"}

    def chat(*parts):
        return {"messages": [turn("user", *parts, "what?"), answer]}

    shared = [{"from": "human", "value": "<image>what?"}, {"from": "gpt", "value": "a cat"}]
    return [
        chat(PICTURE | {"text": None, "index": 0}) | {"images": [name]},
        chat(PICTURE | {"image": name}),
        chat(PICTURE | {"url": f"file://{file}"}),
        chat({"type": "image_url", "image_url": {"url": url}}),
        chat() | {"image": name},
        {"messages": [{"role": "user", "content": "<image>what?"}, answer], "images": [{"path": name}]},
        {"conversations": shared, "image": name},
        {"prompt": [turn("user", PICTURE, "what?")], "completion": [answer], "images": [name]},
        {"prompt": "what?", "completion": "a cat", "image": name},
        {"instruction": "<image>what?", "output": "a cat", "images": [name]},
        {"query": "what?", "response": "a cat", "images": json.dumps([name])},
    ]


def test_every_layout_gives_the_same_sample(tmp_path, bases):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    tiny_vlms.save_picture(file := tmp_path / "cat.png", 0)
    records = layouts(file)
    sources = [write_records(tmp_path / f"{at}.jsonl", [record]) for at, record in enumerate(records)]
    stored = {"messages": [turn("user", "what?"), turn("assistant", "a cat")]}
    stored["photos"] = [{"bytes": file.read_bytes(), "path": None}]
    parquet.write_table(arrow.Table.from_pylist([stored]), tmp_path / "stored.parquet")
    sources.append({"path": str(tmp_path / "stored.parquet"), "fields": {"image": "photos"}})
    batch = whole(data_of(sources, model={"hf": bases["llava"]}).train)
    processor = transformers.AutoProcessor.from_pretrained(bases["llava"])
    record = {"messages": [turn("user", PICTURE, "what?"), turn("assistant", "a cat")], "images": [file.name]}
    for name, expected in processed(processor, tmp_path, record).items():
        assert torch.equal(batch[name], torch.cat([expected] * len(sources)))
    assert {processor.decode(row[row != -100]) for row in batch["labels"]} == {"a cat<eos>"}


def test_pictures_in_any_source_choose_the_task_and_count_in_the_costs(tmp_path, bases):
    plain, pictured, twice = conversations(tmp_path, 3)
    plain["messages"][0] = turn("user", "long " * 90)
    texts = write_records(tmp_path / "texts.jsonl", [{"text": "the cat"}])
    chats = write_records(tmp_path / "chats.jsonl", [plain])
    model = {"hf": bases["idefics3"]}
    assert data_of([texts, chats], model=model).task.name == "causal-lm"
    data = data_of(
        [texts, chats, write_records(tmp_path / "both.jsonl", [plain, pictured, twice])], model=model
    )
    source, batch = data.train, whole(data.train)
    assert data.task.name == "vision-language"
    assert source.lengths.tolist() == batch["attention_mask"].sum(1).tolist()
    extra = data.task.sample_costs(source, np.arange(5), False) - source.lengths
    # A tile has 16 patches, in a tower of half the language model's width.
    assert extra.tolist() == [0, 0, 0, 3 * 16 / 4, (5 + 3) * 16 / 4]
    traced = longest_batches(source, 1, 1)[1]
    assert (traced["input_ids"].shape[1], traced["pixel_values"].shape[1]) == (source.lengths.max(), 8)


@pytest.mark.parametrize("family", tiny_vlms.FAMILIES)
def test_the_plan_traces_the_pictures(tmp_path, bases, family):
    file = write_records(tmp_path / "train.jsonl", conversations(tmp_path, 3))
    found = forecast(configure(file, model={"hf": bases[family], "lora": {}}), gpus=[2**33])
    assert found.decision.fits
    assert found.decision.caveats == []


def test_a_mode_that_needs_every_block_in_every_pass_is_refused_for_mixed_records(tmp_path, bases):
    file = write_records(tmp_path / "train.jsonl", conversations(tmp_path, 3))
    config = configure(file, model={"hf": bases["llava"]}, distributed={"sharding": "full"})
    with pytest.raises(InputError, match="records without pictures"):
        forecast(config, gpus=[2**33, 2**33])


@pytest.mark.parametrize(
    ("targets", "tower"), [([], False), (["all-linear"], False), (["*vision*.q_proj"], True)]
)
def test_lora_leaves_the_vision_tower_alone_unless_asked(tmp_path, bases, targets, tower):
    file = write_records(tmp_path / "train.jsonl", conversations(tmp_path, 2))
    _, built, _ = everything_of(file, model={"hf": bases["llava"], "lora": {"targets": targets}})
    trained = [name for name, weight in built.module.named_parameters() if weight.requires_grad]
    assert {"language_model" not in name for name in trained} == {tower}


def test_text_is_cut_and_a_picture_never_is(tmp_path, bases):
    name = tiny_vlms.save_picture(tmp_path / "a.png", 0)
    first = [turn("user", PICTURE, "what?"), turn("assistant", "cat " * 30)]
    late = [turn("user", "hi"), turn("assistant", "cat " * 30), *first]
    file = write_records(
        tmp_path / "a.jsonl", [{"messages": each, "images": [name]} for each in (first, late)]
    )
    data = data_of(file, model={"hf": bases["gemma3"]}, data={"max_length": 60})
    assert {value.shape for name, value in whole(data.train).items() if name != "pixel_values"} == {(1, 60)}
    assert {"records-truncated", "records-pictures-cut"} <= {note.code for note in data.notes}


def test_the_processor_takes_its_settings_and_keeps_them(tmp_path, bases):
    file = write_records(tmp_path / "train.jsonl", conversations(tmp_path, 2))
    keys = {"model": {"hf": bases["idefics3"]}, "data": {"processor_args": {"do_image_splitting": False}}}
    data, built, _ = everything_of(file, **keys)
    assert whole(data.train)["pixel_values"].shape[:2] == (1, 1)
    built.save_assets(tmp_path)
    assert not transformers.AutoProcessor.from_pretrained(
        tmp_path / "pretrained"
    ).image_processor.do_image_splitting
    with pytest.raises(InputError, match='no setting "split"'):
        data_of(file, model=keys["model"], data={"processor_args": {"split": False}})


@pytest.mark.parametrize(
    ("question", "answer", "images", "message"),
    [
        ([PICTURE], ["yes"], ["gone.png"], "gone.png: there is no such image"),
        ([PICTURE], ["yes"], ["long.png"], "the image is too large"),
        ([PICTURE], ["yes"], ["https://example.invalid/a.png"], "mpt downloads no images"),
        ([PICTURE], ["yes"], [], "1 place for a picture, but the record lists 0 images"),
        (["<image><image>"], ["yes"], ["1-0.png"], "2 places for a picture, but the record lists 1 image"),
        (["<image>"], ["yes"], [], "0 pictures, but .* it has <image> 1 time"),
        (["draw"], [PICTURE], ["1-0.png"], "message 2 is an answer with a picture"),
        ([{"type": "video"}], ["yes"], [], 'a part of type "video"'),
    ],
)
def test_a_bad_record_is_named(tmp_path, bases, question, answer, images, message):
    pytest.importorskip("PIL.Image").new("L", (402, 2)).save(tmp_path / "long.png")
    bad = {"messages": [turn("user", *question), turn("assistant", *answer)], "images": images}
    file = write_records(tmp_path / "train.jsonl", [*conversations(tmp_path, 2), bad])
    with pytest.raises(InputError, match=f"train.jsonl:3: .*{message}"):
        data_of(file, model={"hf": bases["llava"]})


def test_pictures_are_never_dropped(tmp_path, bases, gpt):
    file = write_records(tmp_path / "train.jsonl", conversations(tmp_path, 2))
    for model in ({"hf": bases["llava"], "task": "causal-lm"}, {"hf": gpt}):
        with pytest.raises(InputError, match=r"train.jsonl:2: .*(vision-language|would not reach the model)"):
            data_of(file, model=model)


def test_a_processor_that_needs_torchvision_says_so(tmp_path, bases):
    if transformers.utils.is_torchvision_available():
        pytest.skip("torchvision is installed")
    base = Path(shutil.copytree(bases["llava"], tmp_path / "base"))
    settings = {"image_processor": {"image_processor_type": "Qwen2VLImageProcessor"}}
    settings["video_processor"] = {"video_processor_type": "Qwen2VLVideoProcessor"}
    (base / "processor_config.json").write_text(
        json.dumps(settings | {"processor_class": "Qwen2VLProcessor"})
    )
    file = write_records(tmp_path / "train.jsonl", conversations(tmp_path, 2))
    with pytest.raises(InputError, match=r"processor of .* needs torchvision"):
        data_of(file, model={"hf": str(base)})


def test_pictures_are_checked_again_when_one_changes(tmp_path, bases):
    file = write_records(tmp_path / "a.jsonl", conversations(tmp_path, 2))
    data = data_of(file, model={"hf": bases["llava"]})
    assert data.train.listed_files == {"data.train": [str(tmp_path / "1-0.png")]}
    (tmp_path / "1-0.png").write_text("<html>")
    with pytest.raises(InputError, match=r"^\S*a\.jsonl:2: .*1-0\.png: this is not an image"):
        data_of(file, model={"hf": bases["llava"]})


def test_a_conversation_too_long_for_the_processor_is_refused(tmp_path, bases):
    (record,) = conversations(tmp_path, 2)[1:]
    record["messages"][-1] = turn("assistant", "cat " * 1_100_000)
    with pytest.raises(InputError, match=r"a\.jsonl:1: this conversation is too long"):
        data_of(write_records(tmp_path / "a.jsonl", [record]), model={"hf": bases["llava"]})
