"""The subset of Thrift's compact protocol that a Parquet footer uses. A struct is a dict by field id."""

from enum import IntEnum
from typing import Any, NamedTuple


class WireType(IntEnum):
    TRUE = 1
    FALSE = 2
    BYTE = 3
    INT16 = 4
    INT32 = 5
    INT64 = 6
    DOUBLE = 7
    BINARY = 8
    LIST = 9
    STRUCT = 12


class Field(NamedTuple):
    """A list's `value` is a `Field` with the elements' type and a Python list."""

    wire_type: int
    value: Any


type Struct = dict[int, Field]

# Plain integers, as comparing with an enum's members would double the time.
_TRUE, _FALSE, _BYTE, _INT16, _, _INT64, _DOUBLE, _BINARY, _LIST, _STRUCT = map(int, WireType)
_MAX_SHORT_FORM = 15


class _Decoder:
    def __init__(self, data: bytes) -> None:
        self._data, self._offset = data, 0

    def read_struct(self) -> Struct:
        fields, field_id = {}, 0
        while header := self._read_byte():
            delta, wire_type = header >> 4, header & 0xF
            field_id = field_id + delta if delta else self._read_value(_INT16)
            # A boolean field's value is its type.
            fields[field_id] = Field(wire_type, None if wire_type <= _FALSE else self._read_value(wire_type))
        return fields

    def _read_value(self, wire_type: int) -> Any:
        if _INT16 <= wire_type <= _INT64:
            zigzag = self._read_varint()
            return (zigzag >> 1) ^ -(zigzag & 1)
        if wire_type == _STRUCT:
            return self.read_struct()
        if wire_type == _LIST:
            length, element_type = divmod(self._read_byte(), 16)
            length = self._read_varint() if length == _MAX_SHORT_FORM else length
            return Field(element_type, [self._read_value(element_type) for _ in range(length)])
        if wire_type > _BINARY:
            raise ValueError(f"Thrift type {wire_type} does not occur in a Parquet footer.")
        size = self._read_varint() if wire_type == _BINARY else 8 if wire_type == _DOUBLE else 1
        self._offset += size
        return self._data[self._offset - size : self._offset]

    def _read_byte(self) -> int:
        self._offset += 1
        return self._data[self._offset - 1]

    def _read_varint(self) -> int:
        number = shift = 0
        while (byte := self._read_byte()) & 0x80:
            number |= (byte & 0x7F) << shift
            shift += 7
        return number | byte << shift


def decode_struct(data: bytes) -> Struct:
    return _Decoder(data).read_struct()


def encode_struct(fields: Struct) -> bytes:
    """Serialize `fields`. A nested struct may be passed as bytes from an earlier call."""
    output = bytearray()
    _write_value(output, _STRUCT, fields)
    return bytes(output)


def _write_value(output: bytearray, wire_type: int, value: Any) -> None:
    if _INT16 <= wire_type <= _INT64:
        _write_varint(output, (value << 1) ^ (value >> 63))
    elif isinstance(value, bytes):
        if wire_type == _BINARY:
            _write_varint(output, len(value))
        output += value
    elif wire_type == _LIST:
        element_type, elements = value
        output.append(min(len(elements), _MAX_SHORT_FORM) << 4 | element_type)
        if len(elements) >= _MAX_SHORT_FORM:
            _write_varint(output, len(elements))
        for element in elements:
            _write_value(output, element_type, element)
    elif wire_type == _STRUCT:
        previous_id = 0
        for field_id, field in value.items():
            if 0 < field_id - previous_id <= _MAX_SHORT_FORM:
                output.append((field_id - previous_id) << 4 | field.wire_type)
            else:
                output.append(field.wire_type)
                _write_value(output, _INT16, field_id)
            _write_value(output, field.wire_type, field.value)
            previous_id = field_id
        output.append(0)


def _write_varint(output: bytearray, number: int) -> None:
    while number >= 0x80:
        output.append(number & 0x7F | 0x80)
        number >>= 7
    output.append(number)
