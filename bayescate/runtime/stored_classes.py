"""The registry of the library's classes that a saved fit may hold.

Stored names are a permanent format, and are independent of class and attribute names.
See docs/saving.md before adding, removing or renaming a field of a registered class.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple


class StoredClass(NamedTuple):
    """A registered class, with the attribute that holds each stored field."""

    cls: type
    attribute_by_field: dict[str, str]


STORED_CLASSES: dict[str, StoredClass] = {}
"""The registered classes, by stored name."""


def store_as[Class: type](name: str, /, **field_by_attribute: str) -> Callable[[Class], Class]:
    """Register a dataclass, Equinox module or named tuple under the stored `name`.

    Parameters
    ----------
    **field_by_attribute
        The stored field of each attribute that has been renamed. The others keep their own name.
    """

    def register_class(cls: Any) -> Any:
        is_dataclass = dataclasses.is_dataclass(cls)
        attributes = (
            [attribute.name for attribute in dataclasses.fields(cls)]
            if is_dataclass
            else cls._fields
        )
        if unknown := field_by_attribute.keys() - attributes:
            raise TypeError(f"{cls.__name__} has no attributes {sorted(unknown)}.")
        if name in STORED_CLASSES and STORED_CLASSES[name].cls.__qualname__ != cls.__qualname__:
            raise TypeError(f"The stored name {name!r} belongs to {STORED_CLASSES[name].cls}.")
        fields = {
            field_by_attribute.get(attribute, attribute): attribute for attribute in attributes
        }
        STORED_CLASSES[name] = StoredClass(cls, fields)
        return cls

    return register_class
