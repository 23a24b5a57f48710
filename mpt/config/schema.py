"""The config's JSON Schema: what people may write, which is wider than what the models hold."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from mpt.config.problems import sections
from mpt.config.root import Config
from mpt.config.targets import TARGET_PATTERN

_TARGET = {"type": "string", "pattern": TARGET_PATTERN}
# Editors read `65_536` and `2**16` as text.
_NUMBER_AS_TEXT = {"type": "string", "pattern": r"^[-+]?[0-9.][0-9_.]*([eE][-+]?[0-9]+| ?\*\* ?-?[0-9]+)?$"}
_SWITCH_AS_TEXT = {"type": "string", "pattern": "^([Yy]es|[Nn]o|[Oo]n|[Oo]ff|YES|NO|ON|OFF)$"}


def config_schema() -> dict[str, Any]:
    schema = Config.model_json_schema(schema_generator=_Lenient)
    definitions = schema["$defs"]
    for section in sections():
        definition = schema if section is Config else definitions[section.__name__]
        # A file with a base, or one that is a base, may leave out anything.
        definition.pop("required", None)
        for name, field in section.model_fields.items():
            if field.default_factory is not None:
                definition["properties"][name] = _widened(definition["properties"][name], {"type": "null"})
    for name in ("ModelConfig", "OptimizerConfig", "ScheduleConfig"):
        names = definitions[name]["properties"]["name"]["anyOf"]
        definitions[name] = _widened(definitions[name], _TARGET, *names)
    definitions["Target"] = _widened(definitions["Target"], _TARGET)
    definitions["Worker"] = _widened(definitions["Worker"], {"type": "string"})
    base = {"type": "string", "description": "Another config, which this file's keys are laid over."}
    schema["properties"] = {"base": base, **schema["properties"]}
    return {"$schema": _Lenient.schema_dialect, **schema, "title": "mpt config"}


def _widened(schema: JsonSchemaValue, *others: JsonSchemaValue) -> JsonSchemaValue:
    notes: JsonSchemaValue = {key: schema[key] for key in ("description", "default") if key in schema}
    return {**notes, "anyOf": [{key: value for key, value in schema.items() if key not in notes}, *others]}


def _any_spelling(choice: str) -> str:
    return "".join("[-_]" if c in "-_" else f"[{c}{c.upper()}]" if c.isalpha() else c for c in choice)


class _Lenient(GenerateJsonSchema):
    def int_schema(self, schema: Any) -> JsonSchemaValue:
        return _widened(super().int_schema(schema), _NUMBER_AS_TEXT)

    def float_schema(self, schema: Any) -> JsonSchemaValue:
        return _widened(super().float_schema(schema), _NUMBER_AS_TEXT)

    def bool_schema(self, schema: Any) -> JsonSchemaValue:
        return _widened(super().bool_schema(schema), _SWITCH_AS_TEXT)

    def literal_schema(self, schema: Any) -> JsonSchemaValue:
        pattern = f"^({'|'.join(map(_any_spelling, schema['expected']))})$"
        return _widened(super().literal_schema(schema), {"type": "string", "pattern": pattern})

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False
