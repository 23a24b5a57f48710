"""The `data` section."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator, SerializeAsAny, TypeAdapter

from mpt.config.arguments import Arguments
from mpt.config.section import Conflict, Section
from mpt.config.sources import FileSource, Reading, SourceName, Weight
from mpt.config.targets import Target, is_target
from mpt.config.values import AutoNatural, BelowOne, Count, Folded, Text, fold_name


def target_or_path(given: Any) -> Any:
    """`train: data.py:train_set` and `train: reviews.jsonl` are short for a mapping of one key."""
    if isinstance(given, str):
        return {"target" if is_target(given) or given.endswith(".py") else "path": given}
    return given


class ListedTarget(Target):
    """A target in a list of sources."""

    weight: Weight = None
    name: SourceName = None


def _read_source(given: Any) -> Target | FileSource:
    if isinstance(given, Target | FileSource):
        return given
    given = target_or_path(given)
    if not isinstance(given, dict):
        raise ValueError(f"expected a target (data.py:train_set) or {{path: FILE}}, got {given!r}")
    if "target" in given or ("args" in given and "path" not in given):
        return (ListedTarget if {"weight", "name"} & set(given) else Target).model_validate(given)
    return FileSource.model_validate(given)


DataSource = Annotated[
    Target | FileSource,
    PlainValidator(_read_source, json_schema_input_type=str | Target | FileSource),
    SerializeAsAny(),
]


def _read_sources(given: Any) -> Any:
    if not isinstance(given, list | tuple):
        return _read_source(given)
    if not given:
        raise ValueError("expected at least one source, got an empty list")
    return TypeAdapter(list[DataSource]).validate_python(given)


Sources = Target | FileSource | list[Target | FileSource]
DataSources = Annotated[
    Sources,
    PlainValidator(
        _read_sources,
        json_schema_input_type=str | Target | FileSource | list[str | ListedTarget | FileSource],
    ),
    SerializeAsAny(),
]


def listed_sources(given: Sources | None) -> list[Target | FileSource]:
    """Return the sources of `data.train` or `data.val` as a list, however many there are."""
    return given if isinstance(given, list) else [] if given is None else [given]


def _read_weights(given: Any) -> Any:
    if is_target(given) or not isinstance(given, str):
        return Target.model_validate(given)
    if fold_name(given) != "balanced":
        raise ValueError(f"expected balanced or a target (data.py:weights), got {given!r}")
    return "balanced"


SampleWeights = Annotated[
    Literal["balanced"] | Target,
    PlainValidator(_read_weights, json_schema_input_type=Literal["balanced"] | Target),
    SerializeAsAny(),
]


class DataConfig(Section):
    train: DataSources = Field(
        description="A target that returns a torch `Dataset`, a file source, or a list of them."
    )
    val: DataSources | None = Field(None, description="The validation data, in the same forms.")
    val_fraction: BelowOne = Field(
        0.0, description="The fraction of `train` to hold out, if there is no `val`."
    )
    collate: Target | None = Field(None, description="`fn(samples) -> batch`. It sees one micro-batch.")
    val_collate: Target | None = Field(None, description="The same for validation. Defaults to `collate`.")
    shuffle: bool = Field(True, description="A new order each epoch. `false` keeps the dataset's order.")
    sample_weights: SampleWeights | None = Field(
        None,
        description="Draw each epoch's samples with replacement: `balanced` draws each class equally often, "
        "and a target is `fn(dataset) -> a weight for each sample`.",
    )
    drop_last: bool = Field(False, description="Leave out the short last batch of each epoch.")
    loader_workers: AutoNatural = Field("auto", description="Loader processes for each worker.")
    max_length: Count | None = Field(None, description="Text sources: the most tokens in one sample.")
    chat_template: Text | None = Field(
        None, description="A Jinja template, or a file with one, in place of the tokenizer's."
    )
    train_on: Annotated[Literal["assistant", "all"], Folded] = Field(
        "assistant", description="Whose tokens count in the loss, in chats and completions."
    )
    image_size: Count | None = Field(
        None, description="Images: the side in pixels. By default the model's own, or 64 if it names none."
    )
    augment: bool = Field(True, description="Images: crop training images at random.")
    mirror: bool = Field(False, description="Images: whether `augment` also mirrors half of them.")
    processor_args: Arguments | None = Field(
        None, description="Conversations with pictures: settings for the model's processor, such as `size`."
    )
    reading: Reading = Field(default_factory=Reading, description="The rules by which files become samples.")

    def _conflicts(self) -> Iterator[Conflict]:
        if self.val is not None and self.val_fraction:
            yield "val_fraction", "does nothing beside data.val; keep one"
        weighed = [getattr(source, "weight", None) is not None for source in listed_sources(self.train)]
        if any(weighed) and not all(weighed):
            yield f"train.{weighed.index(False)}", "has no weight, and others do; give all one, or none"
        if any(weighed) and not isinstance(self.train, list):
            yield "train.weight", "does nothing outside a list of sources; remove it"
        if any(weighed) and self.sample_weights is not None:
            yield "sample_weights", "draws the samples, and so do the sources' weights; keep one"
        if any(getattr(source, "weight", None) for source in listed_sources(self.val)):
            yield "val", "has a weight, but validation scores every sample once; remove it"
        names = [name for source in listed_sources(self.val) if (name := getattr(source, "name", None))]
        if len(set(names)) < len(names):
            yield "val", "has two sources of one name; rename one"
        if self.sample_weights is not None and not self.shuffle:
            yield "sample_weights", "draws at random, and data.shuffle is false; keep one"
