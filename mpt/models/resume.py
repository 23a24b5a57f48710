"""The model of a run that resumes: the one that the run describes, whatever has become of its base."""

from mpt.checkpoint.tensors import read_tensors
from mpt.config import Config
from mpt.data.pretrained import Pretrained, chat_template, find_pretrained, read_origin
from mpt.errors import InputError
from mpt.models.build import build_from_run, build_from_spec, rebuild_start
from mpt.models.spec import BuiltModel, ModelSpec, SavedModel
from mpt.runs.units import listed

_ADVICE = "Undo that, or start a new run from its weights with model.init_from."


def resumed_pretrained(config: Config, saved: SavedModel) -> Pretrained | None:
    """Return the run's copy of its base's config and tokenizer, or on other hosts the base at its commit."""
    if config.model.hf is None or saved.run is None or "hf" not in read_origin(saved.run):
        return find_pretrained(config, saved.origin.get("revision"))
    pretrained, template = Pretrained.of_run(saved.run, config), chat_template(config)
    if template is not None and template != pretrained.tokenizer.chat_template:
        raise InputError(f"this run cannot resume with another data.chat_template. {_ADVICE}")
    return pretrained


def resumed_model(
    config: Config,
    spec: ModelSpec,
    pretrained: Pretrained | None,
    saved: SavedModel,
    as_stored: bool,
    at_start: bool,
) -> BuiltModel:
    """Build the model for a checkpoint to be loaded into. `at_start` asks for the run's first weights."""
    if saved.run is None or saved.checkpoint is None or (pretrained and pretrained.folder is None):
        return build_from_spec(config, spec, pretrained, as_stored)
    _refuse_other_meaning(ModelSpec.read(saved.run) or spec, spec)
    if pretrained is None:
        return build_from_run(config, spec, None, saved.run, None)
    weights = read_tensors(saved.checkpoint / "model.safetensors")
    build = rebuild_start if at_start else build_from_run
    return build(config, spec, pretrained, saved.run, weights, as_stored)


def _refuse_other_meaning(before: ModelSpec, now: ModelSpec) -> None:
    if before.task != now.task:
        raise InputError(f"this run's task is {before.task}, and it cannot resume as {now.task}. {_ADVICE}")
    if before.class_names and now.class_names and before.class_names != now.class_names:
        raise InputError(
            f"this run has learnt the classes {listed(before.class_names)}, and cannot resume with "
            f"{listed(now.class_names)}. {_ADVICE}"
        )
