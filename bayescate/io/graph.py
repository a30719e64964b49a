"""Objects as a flat list of JSON nodes and a list of arrays, and back.

A value is a JSON scalar, a list of values, ``{"node": k}`` or ``{"array": k}``. A node is
``{"type": name, "fields": {name: value}}``, and refers only to nodes before it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bayescate.io.codecs import CodecRegistry, UnsavableError

Json = Any
Fields = dict[str, Any]
Migration = Callable[[str, Fields], tuple[str, Fields]]
"""Converts a node's type name and loaded fields from one format version to the next."""

_SCALAR_TYPES = {type(None), bool, int, str}


class Flattener:
    """Collects the `nodes` and `arrays` of the values that it is given, each object once."""

    def __init__(self, codecs: CodecRegistry) -> None:
        self.nodes: list[Json] = []
        self.arrays: list[np.ndarray] = []
        self._codecs = codecs
        # A reference to each object prevents the reuse of its id.
        self._references: dict[int, tuple[Json, object]] = {}

    def add_value(self, value: Any) -> Json:
        value_type = type(value)
        if value_type in _SCALAR_TYPES or (value_type is float and math.isfinite(value)):
            return value
        if value_type is list:
            return value if _has_only_scalars(value) else [self.add_value(item) for item in value]
        if id(value) not in self._references:
            self._references[id(value)] = self._create_reference(value), value
        return self._references[id(value)][0]

    def _create_reference(self, value: Any) -> Json:
        # joblib gives its workers large arrays as memory maps.
        if type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            self.arrays.append(value)
            return {"array": len(self.arrays) - 1}
        codec, fields = self._codecs.get_for_value(value), {}
        parts = dict(zip(codec.fields, codec.split(value), strict=True))
        for field, part in parts.items():
            try:
                fields[field] = self.add_value(part)
            except UnsavableError as error:
                if type(value).__module__.startswith("bayescate."):
                    error.path.append(field)
                if error.column is None:
                    error.column = parts.get("name")
                raise
        self.nodes.append({"type": codec.name, "fields": fields})
        return {"node": len(self.nodes) - 1}


def rebuild_value(
    root: Json,
    nodes: Sequence[Json],
    arrays: Sequence[np.ndarray],
    codecs: CodecRegistry,
    migrations: Sequence[Migration] = (),
) -> Any:
    """Deserialise the value that `root` refers to, applying `migrations` to each node first."""
    objects: list[Any] = []

    def resolve_value(value: Json) -> Any:
        if isinstance(value, list):
            return value if _has_only_scalars(value) else [resolve_value(item) for item in value]
        if isinstance(value, dict):
            return objects[value["node"]] if "node" in value else arrays[value["array"]]
        return value

    for node in nodes:
        name = node["type"]
        fields = {field: resolve_value(part) for field, part in node["fields"].items()}
        for migrate in migrations:
            name, fields = migrate(name, fields)
        codec = codecs.get_by_name(name)
        # A field's default must never replace a missing stored value.
        if mismatched_fields := fields.keys() ^ set(codec.fields):
            raise ValueError(f"the fields of {name} differ in {sorted(mismatched_fields)}")
        objects.append(codec.join(**fields))
    return resolve_value(root)


def _has_only_scalars(items: list[Any]) -> bool:
    """Return whether all `items` are JSON scalars. This avoids a call per row of a text column."""
    return _SCALAR_TYPES.issuperset(map(type, items))
