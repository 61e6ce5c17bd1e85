"""`@frozen` compares, hashes and prints as a frozen dataclass does."""

from dataclasses import field, replace

from perfbpfd.base.frozen import frozen


@frozen
class Point:
    x: int
    note: str = field(default="", compare=False, repr=False)


@frozen
class Pixel(Point):
    pass


def test_instances_go_by_their_class_and_their_compared_fields():
    assert len({Point(1, "a"), Point(1, "b"), replace(Point(2), x=1)}) == 1
    assert Point(1) not in (Point(2), Pixel(1), 1)
    assert repr(Pixel(1, "secret")) == "Pixel(x=1)"
