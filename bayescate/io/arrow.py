"""The stored form of an Arrow-backed column.

Arrow's own files can name extension types for the reader to call, so they are not used.
"""

from typing import Any

import pandas as pd

from bayescate.io.codecs import UnreadableError, UnsavableError

_Parts = tuple[list[Any], Any, Any]
"""The type's name and arguments, the values, and the null mask."""


def split_column(column: Any) -> _Parts:
    import pyarrow as pa  # type: ignore[import-untyped, unused-ignore]

    array = pa.array(column)
    return _split_array(pa, array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array)


def join_column(type: list[Any], values: Any, missing: Any) -> Any:
    try:
        import pyarrow as pa
    except ImportError:
        raise UnreadableError("holds an Arrow-backed column. Install pyarrow.") from None
    return pd.arrays.ArrowExtensionArray(_join_array(pa, type, values, missing))


def _split_array(pa: Any, array: Any) -> _Parts:
    arrow_type = array.type
    if pa.types.is_dictionary(arrow_type):
        parts = [_split_array(pa, part) for part in (array.indices, array.dictionary)]
        return ["dictionary", arrow_type.ordered], parts, None
    type_description = _describe_type(pa, arrow_type)
    if pa.types.is_primitive(arrow_type) and arrow_type not in (pa.null(), pa.bool_()):
        # The raw bits preserve nanoseconds, and distinguish NaN from null.
        bits = array.view(pa.type_for_alias(f"uint{arrow_type.bit_width}")).fill_null(0)
        return type_description, bits.to_numpy(), array.is_null().to_numpy(zero_copy_only=False)
    return type_description, array.to_pylist(), None


def _describe_type(pa: Any, arrow_type: Any) -> list[Any]:
    if pa.types.is_timestamp(arrow_type):
        return ["timestamp", arrow_type.unit, arrow_type.tz]
    if pa.types.is_decimal(arrow_type):
        return [f"decimal{arrow_type.bit_width}", arrow_type.precision, arrow_type.scale]
    if pa.types.is_fixed_size_binary(arrow_type):
        return ["binary", arrow_type.byte_width]
    try:
        pa.type_for_alias(str(arrow_type))
    except ValueError:
        raise UnsavableError(f"values of the Arrow type {arrow_type}") from None
    return ["plain", str(arrow_type)]


def _join_array(pa: Any, type_description: list[Any], values: Any, missing: Any) -> Any:
    name, *arguments = type_description
    if name == "dictionary":
        indices, labels = (_join_array(pa, *part) for part in values)
        return pa.DictionaryArray.from_arrays(indices, labels, ordered=arguments[0])
    factory_names = {"plain": "type_for_alias", "timestamp": "timestamp", "binary": "binary"}
    factory_names |= {f"decimal{bits}": f"decimal{bits}" for bits in (32, 64, 128, 256)}
    arrow_type = getattr(pa, factory_names[name])(*arguments)
    if missing is None:
        return pa.array(values, arrow_type)
    return pa.array(values, mask=missing).view(arrow_type)
