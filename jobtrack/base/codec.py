"""Named tuples to JSON values and back, with every type checked: what is read comes from files that anyone can edit."""

import enum
import functools
import json
import math
import types
from _blake2 import blake2b  # hashlib loads OpenSSL first, which takes longer than all the recording.
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, Union, cast, get_args, get_origin

T = TypeVar("T")
_Decoder = Callable[[Any], Any]


class RawJson(str):
    """A JSON value that is kept as its text, until someone who knows its shape decodes it."""


def to_json(value: Any) -> RawJson:
    return RawJson(json.dumps(encode(value)))


def from_json(kind: type[T], raw: str) -> T:
    return decode(kind, json.loads(raw))


def encode(value: Any, *, defaults: bool = False) -> Any:
    """Fields at their default are left out unless `defaults` is set."""
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, RawJson):
        return json.loads(value)
    if hasattr(value, "_fields"):
        usual = {} if defaults else value._field_defaults
        return {
            name: encode(field, defaults=defaults)
            for name, field in zip(value._fields, value, strict=True)
            if name not in usual or usual[name] != field
        }
    if isinstance(value, tuple | list):
        return [encode(member, defaults=defaults) for member in value]
    return value


def encode_fields(record: object, names: Iterable[str]) -> dict[str, Any]:
    """Just these fields, in this order, each in full."""
    return {name: encode(getattr(record, name), defaults=True) for name in names}


def decode(kind: type[T], value: Any) -> T:
    """Raises ValueError on a wrong shape. Unknown keys are passed over, so that later releases can add some."""
    return cast(T, _decoder(cast(Any, kind))(value))


@functools.cache
def _decoder(kind: Any) -> _Decoder:
    if get_origin(kind) in (types.UnionType, Union):
        present = _decoder(get_args(kind)[0])
        return lambda value: None if value is None else present(value)
    if get_origin(kind) is tuple:
        member = _decoder(get_args(kind)[0])
        return lambda value: tuple(map(member, _checked(list, value)))
    if kind in _SCALARS:
        return _SCALARS[kind]
    if issubclass(kind, enum.Enum):
        return cast(_Decoder, kind)
    if issubclass(kind, tuple):
        return _record_decoder(kind)
    return functools.partial(_checked, kind)


def _record_decoder(kind: Any) -> _Decoder:
    fields = {name: _decoder(annotation) for name, annotation in kind.__annotations__.items()}

    def decode_record(value: Any) -> Any:
        given = {name: fields[name](field) for name, field in _checked(dict, value).items() if name in fields}
        try:
            return kind(**given)
        except TypeError:
            raise ValueError(f"a field of {kind.__name__} is missing") from None

    return decode_record


def _checked(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise ValueError(f"expected {kind.__name__}")
    return value


def _integer(value: Any) -> int:
    if type(value) is not int or abs(value) >> 64:
        raise ValueError("expected int")
    return value


def _number(value: Any) -> float:
    if type(value) is float and math.isfinite(value):
        return value
    return float(_integer(value))


_SCALARS: dict[Any, _Decoder] = {int: _integer, float: _number, RawJson: to_json}


def digest(*parts: object) -> int:
    """A short hash, for IDs and for values that a public ledger may only compare."""
    return int.from_bytes(blake2b(repr(parts).encode(errors="replace"), digest_size=8).digest(), "big")
