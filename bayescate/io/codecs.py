"""The codecs of the types that a file may hold, and their stored names."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from bayescate.models.regressions.predictors import External
from bayescate.runtime.stored_classes import StoredClass


class UnsavableError(Exception):
    """A value has no stored form. The message describes it, as in "a value of the type X"."""

    def __init__(
        self, description: str, remedy: str = "Convert it to text or numbers, and refit"
    ) -> None:
        super().__init__(description)
        self.remedy = remedy
        self.path: list[str] = []
        """The path of fields to the value, innermost first."""
        self.column: Any = None


class UnreadableError(Exception):
    """A valid file needs what this installation lacks. The message follows the file's name."""


@dataclass
class Codec:
    """The serialiser and deserialiser of one type.

    `split` returns a value's parts in the order of `fields`, and `join` takes them by those names.
    The named parameters of `join` are appended to `fields`. The names are part of the format.
    Subclasses of `types` may have more state, so they match only if `includes_subclasses`.
    """

    name: str
    types: type | tuple[type, ...]
    split: Callable[[Any], Iterable[Any]]
    join: Callable[..., Any]
    includes_subclasses: bool = False
    fields: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        parameters = inspect.signature(self.join).parameters.values()
        self.fields += tuple(each.name for each in parameters if each.kind != each.VAR_KEYWORD)

    @classmethod
    def from_stored_class(cls, name: str, stored: StoredClass) -> "Codec":
        """Store a registered class as its declared fields, and nothing that it has cached."""
        attributes = stored.attribute_by_field

        def split_fields(value: Any) -> list[Any]:
            return [getattr(value, attribute) for attribute in attributes.values()]

        def join_fields(**fields: Any) -> Any:
            return stored.cls(**{attributes[field]: value for field, value in fields.items()})

        return cls(name, stored.cls, split_fields, join_fields, fields=tuple(attributes))


class CodecRegistry:
    """Codecs by name for reading, and by type for writing."""

    def __init__(self, codecs: Iterable[Codec]) -> None:
        self._by_name = {codec.name: codec for codec in codecs}
        self._by_type: dict[type, Codec] = {}
        for codec in self:
            types = codec.types if isinstance(codec.types, tuple) else (codec.types,)
            self._by_type |= dict.fromkeys(types, codec)

    def __iter__(self) -> Iterator[Codec]:
        return iter(self._by_name.values())

    def get_by_name(self, name: str) -> Codec:
        if name not in self._by_name:
            raise UnreadableError(
                f"holds the type {name!r}, which this version does not know. Upgrade bayescate."
            )
        return self._by_name[name]

    def get_for_value(self, value: object) -> Codec:
        value_type = type(value)
        if value_type in self._by_type:
            return self._by_type[value_type]
        for codec in self:
            if codec.includes_subclasses and isinstance(value, codec.types):
                return codec
        if isinstance(value, External):
            raise UnsavableError(
                f"your own estimator, a {get_type_name(value.estimator)}, which a file of arrays "
                "cannot hold",
                "Refit with a built-in effect_model such as 'auto' (other models may be your own)",
            )
        if callable(value):
            raise UnsavableError(
                f"your own code, a {get_type_name(value)}", "Refit with a built-in model"
            )
        raise UnsavableError(f"a value of the type {get_type_name(value)}")


def get_type_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"
