"""One class for each image, with the model's own preprocessing."""

import inspect
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from mpt.data.images.decoding import open_image
from mpt.data.images.source import ImageSource, Preprocessing
from mpt.data.images.store import store_images
from mpt.data.pretrained import Pretrained
from mpt.data.record_set import RecordSet
from mpt.data.records.kinds import BadRecord
from mpt.data.source import Source
from mpt.errors import InputError
from mpt.models.spec import BuiltModel, Head, ModelSpec
from mpt.tasks.classification import Classification
from mpt.tasks.prediction import Prediction, Sampling, device_of

DEFAULT_SIZE = 64  # for a model with no image processor


class ImageClassification(Classification):
    name = "image-classification"
    pipeline_tag = "image-classification"
    kinds = ("image",)
    takes = "a folder of images for each class, or records of image and label"
    input_field = "image"
    head = Head("AutoModelForImageClassification", None, new=True)
    own_keys = ("data.image_size",)
    input_name = "pixel_values"

    @classmethod
    def snippet(cls, spec: ModelSpec, load: str) -> str:
        return load + (
            "processor = transformers.AutoImageProcessor.from_pretrained(path)\n"
            'picture = input("The path of a picture: ")\n'
            'inputs = processor(transformers.image_utils.load_image(picture), return_tensors="pt")\n'
            "print(model.config.id2label[model(**inputs).logits.argmax().item()])\n"
        )

    @classmethod
    def refusal(cls, pretrained: Pretrained | None) -> str | None:
        return None if pretrained is None or pretrained.loads_as(cls.head.auto_class) else "an image model"

    @cached_property
    def preprocessing(self) -> Preprocessing:
        size = self.config.data.image_size
        processor = self.pretrained and self.pretrained.image_processor
        if processor is not None and size is not None:
            _resize(processor, size)
        return Preprocessing(processor, size or DEFAULT_SIZE)

    def encode(self, records: RecordSet) -> Source:
        self.require(records)
        store = store_images(records)
        classes = self.labels.indices(store.label_places, len(store))
        seed = self.config.seed if self.config.data.augment else None
        return ImageSource(store, classes, self.preprocessing, seed, self.config.data.mirror)

    def adapt(self, built: BuiltModel) -> None:
        if self.pretrained is None:
            return
        super().adapt(built)
        if self.labels.names is not None or self.pretrained.read_json("preprocessor_config.json"):
            built.assets.append(self.preprocessing.processor)
        size, own = self.config.data.image_size, getattr(self.pretrained.config, "image_size", None)
        forwards = (inspect.signature(module.forward).parameters for module in built.module.modules())
        if size and own not in (None, size) and any("interpolate_pos_encoding" in f for f in forwards):
            raise InputError(
                f"data.image_size is {size}, but {self.pretrained.name} has learnt the positions of an "
                f"image of {own} pixels, and takes no other. Remove the key."
            )

    def probe_batch(self, model: Any) -> dict[str, Tensor] | None:
        if self.labels.names is None:  # the images come from a Dataset, in a size that is not known
            return None
        from PIL import Image

        images = [Image.linear_gradient("L").rotate(angle).convert("RGB") for angle in (0, 90)]
        return {"pixel_values": self.preprocessing(images), "labels": torch.tensor([0, 1])}

    def predict(
        self, model: nn.Module, records: Sequence[Mapping[str, Any]], sampling: Sampling
    ) -> list[Prediction]:
        if not all("image" in record for record in records):
            raise BadRecord("an image classifier needs an image. Name its field, as in --field image=photo")
        images = [record["image"] for record in records]
        opened = (
            open_image(image, "an image" if isinstance(image, bytes) else str(image)) for image in images
        )
        pixels = torch.cat([self.preprocessing([image]) for image in opened]).to(device_of(model))
        return self.predict_batch(
            model, {"pixel_values": pixels} if self.pretrained else [pixels, None], sampling
        )


def _resize(processor: Any, side: int) -> None:
    """Scale every length that the processor resizes or crops to, so that its images are `side` high."""
    sizes = {
        name: {key: length for key, length in dict(getattr(processor, name, None) or {}).items() if length}
        for name in ("size", "crop_size")
    }
    crops = sizes["crop_size"] and getattr(processor, "do_center_crop", False)
    last = sizes["crop_size" if crops else "size"]
    if (now := last.get("height") or last.get("shortest_edge")) is None:
        raise InputError("data.image_size: this model's image processor has no size to set. Remove the key.")
    for name, size in sizes.items():
        if size:
            scaled = {key: round(length * side / now) for key, length in size.items()}
            setattr(processor, name, type(getattr(processor, name))(**scaled))
