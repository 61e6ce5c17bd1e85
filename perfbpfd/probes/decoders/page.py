"""page(): the page that stands for a folio, from any of the folio's pages or from a bio that carries it."""

from __future__ import annotations

from perfbpfd.base.errors import mismatch
from perfbpfd.probes.decoders.base import Decoder
from perfbpfd.probes.decoders.plain import Address
from perfbpfd.probes.language import nodes
from perfbpfd.probes.language.access import Types, member, offset_of, struct_named
from perfbpfd.probes.language.layout import WORD
from perfbpfd.probes.language.nodes import Bound, Choice, Let, Literal, Load, Operation, Operator
from perfbpfd.probes.language.types import Struct, pointed_to, pointer_to
from perfbpfd.probes.language.values import Value

# A mask for the pages of one folio lies above this, and the address of a page below it.
_LEAST_MASK = -(1 << 32)


def _first_page(types: Types, bio: Value) -> nodes.Word:
    """The page that a bio will transfer next."""
    index = member(member(bio, "bi_iter"), "bi_idx").word
    offset = Operation(Operator.MULTIPLY, index, Literal(struct_named(types, "bio_vec").size))
    vector = Operation(Operator.ADD, member(bio, "bi_io_vec").word, offset)
    return Load(nodes.plus(vector, offset_of(types, "bio_vec", "bv_page")), WORD)


def head_of(types: Types, page: nodes.Word) -> nodes.Word:
    """The first page of a page's folio. The others have a word with its lowest bit set: that page, or a mask."""
    link = Load(nodes.plus(Bound(), offset_of(types, "page", "compound_head", "compound_info")), WORD)
    is_address = Operation(Operator.LESS, link, Literal(_LEAST_MASK))
    head = Choice(is_address, nodes.plus(link, -1), Operation(Operator.AND, Bound(), link))
    return Let(page, Choice(nodes.masked(link, 1), head, Bound()))


def _capture(types: Types, value: Value) -> Value:
    holder = pointed_to(value.type)
    if not (isinstance(holder, Struct) and holder.name in ("bio", "page", "folio")):
        raise mismatch(f"page() needs a bio, a page or a folio, and this is {value.type.spelling}")
    page = _first_page(types, value) if holder.name == "bio" else value.word
    return Value(pointer_to(struct_named(types, "page")), head_of(types, page))


DECODERS = [Decoder("page", Address(), _capture, reads_memory=True, prints_names=False)]
