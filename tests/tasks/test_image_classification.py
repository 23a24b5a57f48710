import numpy as np
import pytest
import torch

from mpt.errors import InputError
from mpt.tasks.prediction import Sampling
from mpt.tasks.trained import load_trained
from tests.support import fine_tunes
from tests.support.building import data_of, everything_of, whole
from tests.support.tiny_hf import write_records

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
Image = pytest.importorskip("PIL.Image")

CLASSES = ["blue", "green", "red"]
HEAD = {"id2label": dict(enumerate(CLASSES)), "ignore_mismatched_sizes": True}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """A folder for each class, and the same images as records in mixed order."""
    folder, draw, records = tmp_path_factory.mktemp("photos"), np.random.RandomState(0), []
    for index in range(30):
        pixels = draw.randint(128, size=(20 + index, 24, 3), dtype="u1")
        pixels[..., 2 - index % 3] += 127
        (folder / CLASSES[index % 3]).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(file := folder / CLASSES[index % 3] / f"{index}.png")
        records.append({"image": str(file), "label": CLASSES[index % 3]})
    return folder, records


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vit")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.ViTConfig(image_size=16, patch_size=8, num_labels=5, **sizes)
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(
        '{"image_processor_type": "ViTImageProcessor", "size": 16}'
    )
    return str(folder)


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resnet")
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 8], depths=[1, 1], num_labels=3)
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    processor = '{"image_processor_type": "ConvNextImageProcessor", "size": 64, "crop_pct": 0.875}'
    (folder / "preprocessor_config.json").write_text(processor)
    return str(folder)


def batch_of(folder, records):
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    pixels = processor([Image.open(record["image"]) for record in records], return_tensors="pt")
    return {**pixels, "labels": torch.tensor([CLASSES.index(record["label"]) for record in records])}


@fine_tunes.IN_FULL_AND_WITH_LORA
def test_two_unequal_workers_follow_transformers(pool, tmp_path, photos, vit, lora):
    train, held_out = photos[1][:24], photos[1][24:]
    job = fine_tunes.records_job(tmp_path, {"hf": vit, "lora": lora}, train, held_out, augment=False)
    run = pool.train(job, tmp_path / "run")
    torch.manual_seed(0)
    model = transformers.AutoModelForImageClassification.from_pretrained(vit, **HEAD)
    if lora:
        linear = ["q_proj", "k_proj", "v_proj", "o_proj", "fc1", "fc2"]
        settings = peft.LoraConfig(r=2, lora_alpha=8, target_modules=linear, modules_to_save=["classifier"])
        model = peft.get_peft_model(model, settings)
    expected = fine_tunes.plain_losses(model, lambda some: model(**batch_of(vit, some)).loss, train)
    assert run.series("loss") == pytest.approx(expected, abs=1e-4)
    out = fine_tunes.export(run, tmp_path / "out")
    exported = transformers.AutoModelForImageClassification.from_pretrained(out, **HEAD if lora else {})
    assert exported(**batch_of(out, held_out)).loss.item() == pytest.approx(run.metrics["val_loss"], abs=1e-5)


@fine_tunes.IN_FULL_AND_WITH_LORA
def test_a_resnets_export_and_predictions_agree_with_its_validation(pool, tmp_path, photos, resnet, lora):
    folder, records = photos
    job = fine_tunes.job({"hf": resnet, "lora": lora}, str(folder), str(folder), image_size=32, shuffle=True)
    run = pool.train(job, tmp_path / "run")
    assert any("classifier" in name for name in run.weights())
    trained = load_trained(run.folder)
    predictions = trained.task.predict(trained.model, records, Sampling())
    for merge in (True, False) if lora else (False,):
        out = fine_tunes.export(run, tmp_path / f"out-{merge}", merge)
        batch = batch_of(out, records)
        assert batch["pixel_values"].shape[2:] == (32, 32)
        output = transformers.AutoModelForImageClassification.from_pretrained(out)(**batch)
        assert output.loss.item() == pytest.approx(run.metrics["val_loss"], abs=1e-5)
        scores, classes = output.logits.softmax(1).max(1)
        assert [row["prediction"] for row in predictions] == [CLASSES[index] for index in classes]
        assert [row["score"] for row in predictions] == pytest.approx(scores.tolist(), abs=1e-5)


def test_only_training_is_augmented_and_alike_on_any_worker(photos):
    keys = {"model": {"name": "cnn"}, "data": {"val_fraction": 0.2, "image_size": 12}}
    data = data_of(photos[0], **keys)
    plain = data_of(photos[0], **keys | {"data": keys["data"] | {"augment": False}})
    assert whole(data.val)[0].equal(whole(plain.val)[0]) and whole(data.val)[0].shape == (6, 3, 12, 12)
    first, second = (data.train.fetch(np.arange(4), epoch)[0] for epoch in (0, 1))
    assert not first.equal(second) and not first.equal(whole(plain.train)[0][:4])
    assert data.train.fetch(np.array([3]), 1)[0][0].equal(second[3])


def test_a_built_in_model_sizes_itself_to_a_folder(photos):
    data, built, objective = everything_of(photos[0], model={"name": "cnn"})
    assert built.spec.args == {"shape": (3, 64, 64), "outputs": 3}
    assert objective.train(built.module, whole(data.train), 30).loss.isfinite()


def test_keys_and_models_that_do_not_suit_the_data_are_refused(tmp_path, photos, vit, gpt):
    texts = write_records(tmp_path / "a.jsonl", [{"text": "a cat"}])
    with pytest.raises(InputError, match="image of 16 pixels"):
        everything_of(photos[0], model={"hf": vit}, data={"image_size": 32})
    with pytest.raises(InputError, match="image-classification: a folder of images"):
        data_of(texts, model={"hf": vit})
    with pytest.raises(InputError, match="not an image model"):
        data_of(photos[0], model={"hf": gpt})
    with pytest.raises(InputError, match=r"data\.image_size does nothing"):
        data_of(texts, model={"hf": gpt}, data={"image_size": 32})
