"""The JVM's generated code: its interpreter, its stubs and its compiled methods. Each piece is a *blob*."""

from __future__ import annotations

import bisect
import functools
import time
from typing import NamedTuple

from perfbpfd.outputs.export.profile import Frame
from perfbpfd.probes.language.layout import WORD
from perfbpfd.reading.stacks.frames import packed
from perfbpfd.reading.stacks.messages import PackedStack
from perfbpfd.reading.stacks.runtimes.hotspot import LIBRARY
from perfbpfd.reading.stacks.runtimes.hotspot.freeing import Freeing
from perfbpfd.reading.stacks.runtimes.hotspot.methods import Method
from perfbpfd.reading.stacks.runtimes.hotspot.streams import Stream
from perfbpfd.reading.stacks.runtimes.hotspot.structs import Structs, Unreadable

_COMPILED_METHODS = ("nmethod", "native nmethod")
# A heap's map has a byte for each segment: how many segments to go back towards the start of its block, or this.
_FREE_SEGMENT = 0xFF
_SEGMENTS_READ = 1024
_MOST_HEAPS, _MOST_INLINED = 8, 64
# Room for the three numbers with which a scope begins.
_SCOPE_BYTES = 15
_MOST_KEPT = 1 << 15


class _Heap(NamedTuple):
    addresses: range
    segment_map: int
    segment_bits: int


class Site(NamedTuple):
    """What is known of one address in a blob."""

    # From the innermost of those that were inlined.
    functions: PackedStack
    # In bytes, with the return address, once the frame is complete. It is 0 or less if that is not known.
    frame_size: int
    holds_since: int
    # The compiler has described this very address, as it does each one that a Java method returns to.
    is_described: bool
    # Where the frame has the true address, if this one is that of the code which deoptimises it.
    original_at: int | None
    blob: Blob


class Blob:
    """A stub, or a compiled method."""

    def __init__(self, structs: Structs, freeing: Freeing, address: int) -> None:
        self._structs, self._address = structs, address
        self.name = structs.memory.text(structs.read("CodeBlob::_name", address))
        self.is_method = self.name in _COMPILED_METHODS
        self._head = structs.memory.read(address, structs.sizes["nmethod" if self.is_method else "CodeBlob"])
        has_offsets = structs.has("CodeBlob::_code_offset")
        start = address + self._field("CodeBlob::_code_offset") if has_offsets else self._field("CodeBlob::_code_begin")
        self.code = range(start, address + self._field("CodeBlob::_data_offset"))
        self.frame_size = WORD * self._field("CodeBlob::_frame_size")
        self.frame_complete_at = start + self._field("CodeBlob::_frame_complete_offset")
        identity = self._field("nmethod::_compile_id") if self.is_method else self.name
        self.holds_since = freeing.holds_since(address, identity, is_code=True)

    def _field(self, *names: str) -> int:
        return self._structs.within(self._head, self._structs.first_of(*names))

    @property
    def method(self) -> int:
        return self._field("CompiledMethod::_method", "nmethod::_method")

    def original_at(self, address: int) -> int | None:
        if self._structs.has("nmethod::_deopt_handler_offset"):
            offsets = self._field("nmethod::_deopt_handler_offset"), self._field("nmethod::_deopt_mh_handler_offset")
            handlers = [self._address + offset for offset in offsets]
        else:
            handlers = [self._field(f"CompiledMethod::_deopt_{each}_begin") for each in ("handler", "mh_handler")]
        return self._field("nmethod::_orig_pc_offset") if address in handlers else None

    @functools.cached_property
    def _tables(self) -> tuple[memoryview, int, int]:
        """The descriptions of its addresses as 32-bit numbers, and where its scopes and its list of methods are."""
        structs, field = self._structs, self._field
        if structs.has("nmethod::_immutable_data"):
            base = field("nmethod::_immutable_data")
            scopes = end = base + field("nmethod::_scopes_data_offset")
            if structs.has("CodeBlob::_mutable_data"):
                methods = field("CodeBlob::_mutable_data") + field("CodeBlob::_relocation_size")
            else:
                methods = self.code.stop + field("nmethod::_metadata_offset")
        else:
            base, scopes = self._address, field("CompiledMethod::_scopes_data_begin")
            end, methods = base + field("nmethod::_dependencies_offset"), base + field("nmethod::_metadata_offset")
        start = base + field("nmethod::_scopes_pcs_offset")
        size = end - start - (end - start) % structs.sizes["PcDesc"]
        return memoryview(structs.memory.read(start, size)).cast("i"), scopes, methods

    def scopes(self, address: int, is_interrupted: bool) -> tuple[list[tuple[int, int]], bool]:
        """The method and the bytecode of each frame at an address, from the innermost, and whether that is exact.

        A description covers the code since the one before it, as the JVM's own flight recorder takes it.
        """
        structs, (descriptions, scopes, methods) = self._structs, self._tables
        step = structs.sizes["PcDesc"] // descriptions.itemsize
        offsets, positions = (
            descriptions[structs.place(f"PcDesc::{name}") // descriptions.itemsize :: step]
            for name in ("_pc_offset", "_scope_decode_offset")
        )
        number = bisect.bisect_left(offsets, address - self.code.start + is_interrupted)
        found: list[tuple[int, int]] = []
        position = positions[number] if number < len(positions) else 0
        while position and len(found) < _MOST_INLINED:
            scope = Stream(structs.memory.read(scopes + position, _SCOPE_BYTES), structs.version)
            position, index, bytecode = scope.number(), scope.number(), scope.number() - 1
            found.append((structs.memory.number(methods + WORD * (index - 1)), max(bytecode, 0)))
        is_exact = number < len(offsets) and offsets[number] == address - self.code.start
        return found or [(self.method, -1)], is_exact


def _heaps(structs: Structs) -> list[_Heap]:
    array, heaps = structs.read("CodeCache::_heaps"), []
    count = structs.read(structs.first_of("GrowableArrayBase::_len", "GenericGrowableArray::_len"), array)
    for number in range(min(count, _MOST_HEAPS)):
        heap = structs.memory.number(structs.read("GrowableArray<int>::_data", array) + WORD * number)
        space, segments = (heap + structs.place(f"CodeHeap::{name}") for name in ("_memory", "_segmap"))
        addresses = range(*(structs.read(f"VirtualSpace::_{end}_boundary", space) for end in ("low", "high")))
        bits = structs.read("CodeHeap::_log2_segment_size", heap)
        heaps.append(_Heap(addresses, structs.read("VirtualSpace::_low", segments), bits % 32))
    return heaps


class CodeCache:
    """It keeps what it has read until the JVM frees something. Its methods raise Unreadable."""

    def __init__(self, structs: Structs, freeing: Freeing) -> None:
        self._structs, self._freeing = structs, freeing
        self._heaps = _heaps(structs)
        self.addresses = range(structs.read("CodeCache::_low_bound"), structs.read("CodeCache::_high_bound"))
        # When it last read anything, and when it last read a blob or a method, in monotonic nanoseconds.
        self.read_at = self.learned_at = 0
        # By address, and negated for one at which the code was interrupted.
        self.sites: dict[int, Site] = {}
        self.methods: dict[int, Method] = {}
        self._blobs: dict[int, Blob] = {}

    def forget(self) -> None:
        for known in (self.sites, self.methods, self._blobs):
            known.clear()

    def mark(self) -> tuple[int, int]:
        """How much has been read so far, for `forget_since`."""
        return len(self.sites), len(self.methods)

    def forget_since(self, mark: tuple[int, int]) -> None:
        """A wrong guess may have led to a method that was freed, and whose memory another will take unnoticed."""
        sites, methods = mark
        while len(self.sites) > sites:
            self.sites.popitem()
        while len(self.methods) > methods:
            self.methods.popitem()

    def _blob_address(self, address: int) -> int:
        structs, heap = self._structs, next((each for each in self._heaps if address in each.addresses), None)
        if heap is None:
            raise Unreadable
        segment = first = (address - heap.addresses.start) >> heap.segment_bits
        steps = b""
        while True:
            if not steps or segment < first:
                first = max(segment - _SEGMENTS_READ, 0)
                steps = structs.memory.read(heap.segment_map + first, segment + 1 - first)
            step = steps[segment - first]
            if step == _FREE_SEGMENT or step > segment:
                raise Unreadable
            if not step:
                break
            segment -= step
        block = heap.addresses.start + (segment << heap.segment_bits)
        if not structs.read("HeapBlock::Header::_used", block):
            raise Unreadable
        return block + structs.sizes["HeapBlock"]

    def _make_room(self) -> None:
        self.read_at = time.monotonic_ns()
        if len(self.sites) + len(self.methods) >= _MOST_KEPT:
            self.forget()

    def method(self, address: int) -> Method:
        if address not in self.methods:
            self._make_room()
            self.methods[address] = Method(self._structs, self._freeing, address)
            self.learned_at = self.read_at
        return self.methods[address]

    def site(self, address: int, is_interrupted: bool = False) -> Site:
        key = -address if is_interrupted else address
        if key not in self.sites:
            self._make_room()
            self.sites[key] = self._read_site(address, is_interrupted)
        return self.sites[key]

    def _read_site(self, address: int, is_interrupted: bool) -> Site:
        start = self._blob_address(address - (not is_interrupted))
        if start not in self._blobs:
            self._blobs[start], self.learned_at = Blob(self._structs, self._freeing, start), self.read_at
        blob = self._blobs[start]
        if not blob.code.start <= address <= blob.code.stop:
            raise Unreadable
        if not blob.is_method:
            return Site(packed(Frame(blob.name, LIBRARY)), blob.frame_size, blob.holds_since, False, None, blob)
        scopes, is_exact = blob.scopes(address, is_interrupted)
        # The methods that compiled code names stay for as long as it does.
        functions = b"".join(self.method(method).frame(bytecode) for method, bytecode in scopes)
        is_described = is_exact or blob.name != "nmethod"
        return Site(functions, blob.frame_size, blob.holds_since, is_described, blob.original_at(address), blob)
