"""Importing a worker's libraries quickly."""

import contextlib
import gc
import importlib
from collections.abc import Iterator

from mpt.config import ModelConfig


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Keep the garbage collector from what is imported inside, which it would search again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def import_hugging_face(settings: ModelConfig) -> None:
    """Import the libraries that the model will need. The code that uses one says so if it is missing."""
    wanted = (
        ["transformers.modeling_utils", "transformers.models.auto.tokenization_auto"] if settings.hf else []
    )
    for name in [*wanted, *(["peft"] if settings.lora else [])]:
        with contextlib.suppress(Exception):
            importlib.import_module(name)
