import io
import pickle
import shutil

import numpy as np
import pytest
from PIL import Image

from mpt.config import FileSource
from mpt.data.images import decoding
from mpt.data.images.decoding import open_image
from mpt.data.images.store import store_images
from mpt.data.record_set import RecordSet
from mpt.errors import InputError
from tests.support.building import data_of
from tests.support.formats import saved

PIXELS = np.zeros((16, 32, 3), np.uint8)
PIXELS[:, :16] = 200


def encoded(image=None, kind="PNG", **options):
    (image or Image.fromarray(PIXELS)).save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


def photos(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(encoded())
    return {"path": str(folder)}


def records_of(source, **keys):
    return RecordSet.find(FileSource(**source), "data.train", **keys)


@pytest.mark.parametrize(("mode", "kind"), [("L", "JPEG"), ("CMYK", "JPEG"), ("RGBA", "PNG"), ("LA", "PNG")])
def test_every_mode_gives_the_same_colours(mode, kind):
    image = open_image(encoded(Image.fromarray(PIXELS).convert(mode), kind), "here")
    assert image.mode == "RGB" and np.abs(np.asarray(image).astype(int) - PIXELS).max() <= 3


def test_sixteen_bits_are_scaled_and_clear_pixels_are_white():
    deep = Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257)
    assert np.array_equal(open_image(encoded(deep), "here"), PIXELS)
    assert open_image(encoded(Image.new("RGBA", (2, 2), (9, 0, 0, 0))), "here").getpixel((0, 0)) == (255,) * 3


def test_a_turned_photo_is_upright():
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown a quarter turn clockwise
    turned = encoded(Image.fromarray(np.rot90(PIXELS)), "JPEG", exif=exif)
    assert np.abs(np.asarray(open_image(turned, "here")).astype(int) - PIXELS).max() <= 3


def test_a_folder_is_labelled_by_class_and_its_strays_are_reported(tmp_path):
    source = photos(tmp_path / "pets", "dog/b.JPG", "cat/2024/a.png", "dog/c.Jpeg", "dog/._c.Jpeg")
    for stray in ("Thumbs.db", "cat/notes.txt", "dog/d.HEIC"):
        (tmp_path / "pets" / stray).write_text("stray")
    records = records_of(source)
    store = pickle.loads(pickle.dumps(store_images(records)))
    assert (list(store.label_places), store.labels.tolist()) == (["cat", "dog"], [0, 1, 1])
    assert np.array_equal(store.image(2), PIXELS)
    (note,) = records.account("image-classification", ["image"], True)[1]
    assert note.severity == "warning" and "cat/notes.txt, dog/d.HEIC, Thumbs.db" in note.message
    shutil.copytree(tmp_path / "pets", tmp_path / "moved")
    assert store_images(records_of({"path": str(tmp_path / "moved")})).digest() == store.digest()


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet", "saved"])
def test_an_image_column_holds_paths_or_bytes(tmp_path, name):
    photos(tmp_path, "img/a.png")
    image = {"bytes": encoded(), "path": "gone.png"} if name in ("a.parquet", "saved") else "img/a.png"
    store = store_images(records_of(saved(tmp_path, name, [{"image": image, "label": "cat"}] * 2)))
    assert len(store) == 2 and np.array_equal(store.image(1), PIXELS)


@pytest.mark.parametrize("keep", [0, 0.7])
def test_a_broken_image_is_named_before_training(tmp_path, keep):
    source = photos(tmp_path, "cat/a.png", "dog/b.png")
    noise = encoded(Image.fromarray(np.random.RandomState(0).randint(0, 255, (64, 64), np.uint8)), "JPEG")
    (tmp_path / "dog/cut.jpg").write_bytes(noise[: int(keep * len(noise))])
    with pytest.raises(InputError, match=r"dog/cut\.jpg: .*Replace or remove it"):
        store_images(records_of(source))


def test_all_broken_images_are_named_at_once(tmp_path):
    source = photos(tmp_path, "cat/a.png", "dog/b.png")
    for name in ("cat/x.jpg", "dog/y.jpg"):
        (tmp_path / name).write_text("<html>")
    with pytest.raises(InputError, match=r"(?s)2 images cannot be read.*cat/x\.jpg.*dog/y\.jpg"):
        store_images(records_of(source))


def test_a_missing_image_is_named_with_its_row(tmp_path):
    with pytest.raises(InputError, match=r"a\.csv:2: .*gone\.png: there is no such image"):
        store_images(records_of(saved(tmp_path, "a.csv", [{"image": "gone.png", "label": 0}])))


def test_loose_images_serve_prediction_only(tmp_path):
    source = photos(tmp_path / "b", "cat/a.png", "loose.png")
    with pytest.raises(InputError, match=r"loose\.png: this image has no label"):
        store_images(records_of(source))
    assert [len(fields) for fields, _ in records_of(source, answers=False).read("image")] == [2, 1]


def test_large_images_are_decoded_one_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_PIXELS", PIXELS[..., 0].size)
    alone, as_rgb = [], decoding._as_rgb
    monkeypatch.setattr(
        decoding, "_as_rgb", lambda image: alone.append(decoding._LARGE_IMAGE.locked()) or as_rgb(image)
    )
    store_images(records_of(photos(tmp_path, "cat/a.png", "dog/b.png")))
    open_image(encoded(Image.new("RGB", (2, 2))), "small")
    assert alone == [True, True, False]


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_an_image_laid_on_white_in_strips_equals_one_laid_whole(mode):
    noise = np.random.RandomState(0).randint(0, 256, (decoding.STRIP_ROWS + 9, 5, 4), np.uint8)
    content = encoded(Image.fromarray(noise).convert(mode))
    clear = Image.open(io.BytesIO(content)).convert("RGBA")
    whole = Image.alpha_composite(Image.new("RGBA", clear.size, "white"), clear).convert("RGB")
    assert np.array_equal(open_image(content, "here"), whole)


def test_the_images_behind_a_table_are_checked_again_when_one_changes(tmp_path):
    photos(tmp_path, "a.png", "b.png")
    source = saved(tmp_path, "a.csv", [{"image": f"{name}.png", "label": name} for name in "ab"])
    assert len(set(store_images(records_of(source)).marks)) == 1
    (tmp_path / "b.png").write_bytes(encoded(Image.new("RGB", (2, 2))))
    assert len(set(store_images(records_of(source)).marks)) == 2
    assert data_of(source).train.listed_files == {"data.train": [str(tmp_path / f"{n}.png") for n in "ab"]}
    (tmp_path / "b.png").write_bytes(encoded()[:60])
    with pytest.raises(InputError, match=r"a\.csv:3: .*b\.png: the image cannot be decoded"):
        store_images(records_of(source))
