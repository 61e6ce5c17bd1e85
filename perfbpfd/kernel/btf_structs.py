"""The records of BTF, the kernel's format for C types, from <linux/btf.h>.

Each type is a BtfType, followed by items that depend on its kind. A `name_off` is an offset into the strings.
"""

from __future__ import annotations

from perfbpfd.kernel.structs import KernelStruct, s32, u8, u16, u32

KIND_INT = 1
KIND_PTR = 2
KIND_ARRAY = 3
KIND_STRUCT = 4
KIND_UNION = 5
KIND_ENUM = 6
KIND_FWD = 7
KIND_TYPEDEF = 8
KIND_VOLATILE = 9
KIND_CONST = 10
KIND_RESTRICT = 11
KIND_FUNC = 12
KIND_FUNC_PROTO = 13
KIND_VAR = 14
KIND_DATASEC = 15
KIND_TYPE_TAG = 18
KIND_ENUM64 = 19

# In the word that follows the record of an integer type, the bit that makes it signed.
INT_SIGNED = 1 << 24


class BtfHeader(KernelStruct):
    """The start of a BTF file. The offsets count from the end of the header."""

    c_name = "struct btf_header"
    is_extensible = True
    _fields_ = (
        ("magic", u16),
        ("version", u8),
        ("flags", u8),
        ("hdr_len", u32),
        ("type_off", u32),
        ("type_len", u32),
        ("str_off", u32),
        ("str_len", u32),
    )


class BtfType(KernelStruct):
    """The record that each type begins with."""

    c_name = "struct btf_type"
    _fields_ = (
        ("name_off", u32),
        ("info", u32),
        ("size", u32),
    )

    @property
    def type(self) -> int:
        """The id of the type that this one refers to. Kinds that have no size keep it in the place of `size`."""
        return int(self.size)

    @property
    def kind(self) -> int:
        return int(self.info >> 24 & 0x1F)

    @property
    def vlen(self) -> int:
        """How many members, parameters or enumerators follow."""
        return int(self.info & 0xFFFF)

    @property
    def kind_flag(self) -> bool:
        """Set for a struct that gives the widths of bit fields, a signed enum, and a union's forward declaration."""
        return bool(self.info >> 31)


class BtfArray(KernelStruct):
    """What follows the record of an array."""

    c_name = "struct btf_array"
    _fields_ = (
        ("type", u32),
        ("index_type", u32),
        ("nelems", u32),
    )


class BtfMember(KernelStruct):
    """A member of a struct or a union. With `kind_flag`, the top byte of `offset` is a bit field's width."""

    c_name = "struct btf_member"
    _fields_ = (
        ("name_off", u32),
        ("type", u32),
        ("offset", u32),
    )


class BtfParam(KernelStruct):
    """A parameter of a function's prototype. The type of `...` is 0."""

    c_name = "struct btf_param"
    _fields_ = (
        ("name_off", u32),
        ("type", u32),
    )


class BtfEnum(KernelStruct):
    """A constant of an enum of up to 32 bits."""

    c_name = "struct btf_enum"
    _fields_ = (
        ("name_off", u32),
        ("val", s32),
    )


class BtfEnum64(KernelStruct):
    """A constant of an enum of 64 bits."""

    c_name = "struct btf_enum64"
    _fields_ = (
        ("name_off", u32),
        ("val_lo32", u32),
        ("val_hi32", u32),
    )


class BtfVariable(KernelStruct):
    """One variable of a section of data."""

    c_name = "struct btf_var_secinfo"
    _fields_ = (("type", u32), ("offset", u32), ("size", u32))
