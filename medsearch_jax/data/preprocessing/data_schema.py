"""A model's preprocessing with its label schema, and their stored form."""

from dataclasses import dataclass
from typing import Any

from medsearch_jax.data.preprocessing.label_schema import LabelSchema
from medsearch_jax.data.preprocessing.pipeline import Preprocessing
from medsearch_jax.data.preprocessing.statistics import InputProfile

# Stored key: attribute. Saved models contain the keys, so only the attributes may be renamed.
_ATTRIBUTES = {
    "task": "task",
    "classes": "classes",
    "multilabel": "multilabel",
    "label_column": "label_column",
    "mask_values": "mask_values",
    "mask_colours": "mask_colours",
    "mask_reading": "mask_reading",
    "merged_values": "merged_values",
    "ignore_value": "ignore_value",
    "channels": "channels",
    "low": "low",
    "high": "high",
    "mean": "mean",
    "std": "std",
    "intensity": "intensity",
    "hounsfield_channels": "hounsfield_channels",
    "normalization_scope": "normalization_scope",
    "slice_plane": "slice_plane",
    "spacing": "spacing",
    "slice_spacing": "slice_spacing",
    "resample_slices": "resample_slices",
    "shape": "shape",
    "longer_side": "longer_side",
}
_PROFILE_ATTRIBUTES = {
    "value_range": "value_range",
    "floor_range": "floor_range",
    "ceiling_range": "ceiling_range",
    "side_range": "side_range",
    "has_8_bit": "has_8_bit",
    "has_grey": "has_grey",
    "has_non_hounsfield": "has_non_hounsfield",
}
# Any other key that format version 1 lacks has its attribute's default.
_VERSION_1_VALUES = {"normalization_scope": "file"}


@dataclass(frozen=True)
class DataSchema(Preprocessing, LabelSchema):
    """All that a model stores about its data: the fields of `Preprocessing` and of `LabelSchema`."""

    def to_json(self) -> dict[str, Any]:
        """Returns plain lists, numbers and strings."""
        profile = self.input_profile and _write_record(self.input_profile, _PROFILE_ATTRIBUTES)
        return _write_record(self, _ATTRIBUTES) | {"input_profile": profile}

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> DataSchema:
        """The inverse of `to_json`, which also reads format version 1."""
        profile_record = record.get("input_profile")
        profile = InputProfile(**_read_record(profile_record, _PROFILE_ATTRIBUTES)) if profile_record else None
        return cls(**_read_record(_VERSION_1_VALUES | record, _ATTRIBUTES), input_profile=profile)


def _write_record(instance: object, attributes: dict[str, str]) -> dict[str, Any]:
    return {key: _convert_sequences(getattr(instance, name), list) for key, name in attributes.items()}


def _read_record(record: dict[str, Any], attributes: dict[str, str]) -> dict[str, Any]:
    return {name: _convert_sequences(record[key], tuple) for key, name in attributes.items() if key in record}


def _convert_sequences(value: Any, sequence_type: type) -> Any:
    if not isinstance(value, list | tuple):
        return value
    return sequence_type(_convert_sequences(item, sequence_type) for item in value)
