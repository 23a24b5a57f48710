"""Lay one set of keys over another: mappings merge, lists replace, and alternatives clear each other."""

from collections.abc import Iterable
from typing import Any

from mpt.config.metric_direction import known_direction
from mpt.config.model import HF_ONLY
from mpt.config.optimizer import PLATEAU_KEYS, TORCH_DEFAULTS, TorchOptions
from mpt.config.reader import Key, Layer
from mpt.config.values import fold_choice

_ALTERNATIVES: dict[Key, tuple[str, ...]] = {
    (): ("loss", "step"),
    ("model",): ("target", "name", "hf"),
    ("data",): ("val", "val_fraction"),
    ("data", "train"): ("target", "path", "hf"),
    ("data", "val"): ("target", "path", "hf"),
    ("optimizer",): ("target", "name"),
    ("schedule",): ("target", "name"),
    ("train",): ("epochs", "steps"),
}


def lay_over(under: Layer, over: Layer) -> Layer:
    values = _merge(under.values, over.values, (), over.blank)
    # Nothing is left of the places under a key that now has a short form, such as `model: cnn`.
    replaced = over.places.keys() - {key[:-1] for key in over.places} - over.blank
    places = {key: place for key, place in under.places.items() if key[:-1] not in replaced}
    return Layer(values, places | over.places, problems=under.problems + over.problems)


def _merge(old: Any, new: Any, key: Key, blank: set[Key]) -> Any:
    if isinstance(old, dict) and key in blank:
        return old  # a section whose lines are all commented out
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    cleared = set(_cleared(old, new, key))
    merged = {name: value for name, value in old.items() if name not in cleared}
    return merged | {
        name: _merge(merged.get(name), value, (*key, name), blank) for name, value in new.items()
    }


def _cleared(old: dict[str, Any], new: dict[str, Any], key: Key) -> Iterable[str]:
    """The inherited alternatives to what `new` sets, and the keys that only they could use."""
    if (
        key == ("checkpoint", "best")
        and "metric" in old
        and new.get("metric", old["metric"]) != old["metric"]
    ):
        implied = known_direction(str(old["metric"])) or "min"  # such a mode says nothing of the new metric
        yield from ["mode"] if old.get("mode") == implied else []
    alternatives = _ALTERNATIVES.get(key, ())
    chosen = next((name for name in alternatives if new.get(name)), None)
    if chosen is None:
        return
    yield from (name for name in alternatives if name != chosen)
    choice = str(fold_choice(new[chosen]))
    if key in (("data", "train"), ("data", "val")) and chosen not in old:
        yield from old
    if key == ("model",) and chosen != "hf":
        yield from HF_ONLY
        if old.get("hf"):
            yield "lora"  # its targets name the layers of the model that is replaced
    if key in (("optimizer",), ("schedule",)) and chosen == "name":
        yield "args"
    if key == ("optimizer",):
        yield from (name for name in TorchOptions.model_fields if name not in TORCH_DEFAULTS.get(choice, ()))
    if key == ("schedule",) and (chosen == "target" or choice == "constant"):
        yield "min_lr_ratio"
    if key == ("schedule",) and choice != "plateau":
        yield from PLATEAU_KEYS
