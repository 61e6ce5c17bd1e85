"""The ring's arithmetic, on plain memory."""

import struct

from hypothesis import given
from hypothesis import strategies as st

from perfbpfd.kernel.ordering import fence_for
from perfbpfd.ringbuf import DATA_OFFSET, DATA_SIZE, HEAD, HEADER, TAIL, Ring, split

PAGE, SIZE = 4096, 256


class Writer:
    """The kernel's side."""

    def __init__(self, position):
        self.memory = bytearray(PAGE + SIZE)
        self.words = memoryview(self.memory).cast("Q")
        self.words[DATA_OFFSET], self.words[DATA_SIZE] = PAGE, SIZE
        self.words[HEAD] = self.words[TAIL] = position

    def write(self, record):
        head = self.words[HEAD]
        if (head - self.words[TAIL]) % 2**64 + len(record) > SIZE:
            return False
        for n, byte in enumerate(record):
            self.memory[PAGE + (head + n) % SIZE] = byte
        self.words[HEAD] = (head + len(record)) % 2**64
        return True


def record(kind, payload):
    padded = payload + b"\xaa" * (-len(payload) % 8)
    return HEADER.pack(kind, 0, HEADER.size + len(padded)) + padded


@given(
    st.sampled_from((0, SIZE - 8, 2**64 - 64)),
    st.lists(st.none() | st.tuples(st.sampled_from((9, 17, 99)), st.binary(max_size=100)), max_size=60),
)
def test_every_record_that_fitted_is_read_once_in_order(position, steps):
    writer, written, read = Writer(position), [], []
    ring = Ring(writer.memory)
    for step in (*steps, None):
        if step and writer.write(record(*step)):
            written.append(record(*step))
        elif step is None:
            records = split(ring.take())
            starts = sorted(start for each in records.starts.values() for start in each)
            read += [records.data[start : start + HEADER.unpack_from(records.data, start)[2]] for start in starts]
            assert not records.damaged
    assert read == written


def test_a_lost_record_gives_its_count_and_not_its_id():
    assert split(record(2, struct.pack("=QQ", 999, 7)) + record(9, b"x")).lost == 7


def test_other_records_among_samples_of_their_size_are_told_apart():
    sample, lost = record(9, bytes(16)), record(2, struct.pack("=QQ", 999, 7))
    assert split(sample * 3).starts == {9: [0, 24, 48]}
    mixed = split(sample + lost + sample)
    assert (mixed.starts, mixed.lost) == ({9: [0, 48]}, 7)
    # The long sample's payload looks like a header.
    assert split(sample + record(9, bytes(16) + sample)).starts == {9: [0, 24]}


@given(st.binary(max_size=200))
def test_damage_ends_the_walk_within_the_data(data):
    records = split(data)
    sizes = [HEADER.unpack_from(data, start)[2] + start for each in records.starts.values() for start in each]
    assert max(sizes, default=0) <= len(data)


def test_barriers_stand_between_the_head_the_copy_and_the_tail():
    writer, barrier, tails = Writer(0), fence_for("aarch64"), []

    def fence():
        barrier()
        tails.append(writer.words[TAIL])
        # Before the first barrier nothing may have been copied, and after the second nothing more.
        writer.memory[PAGE + 8] = len(tails)

    writer.write(record(9, bytes(8)))
    assert Ring(writer.memory, fence).take()[8] == 1
    assert (tails, writer.words[TAIL]) == ([0, 0], 16)
