"""`@frozen` makes, compares, hashes, prints and refuses changes as a frozen dataclass does."""

from dataclasses import FrozenInstanceError, field, replace

import pytest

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


@frozen
class Route(Point):
    stops: list = field(default_factory=list)


def test_a_field_can_be_neither_assigned_nor_deleted_nor_added():
    point = Pixel(1)
    held = {point}
    for change in (lambda: setattr(point, "x", 2), lambda: delattr(point, "x"), lambda: setattr(point, "y", 2)):
        with pytest.raises(FrozenInstanceError, match="Pixel is frozen"):
            change()
    assert point in held


def test_fields_have_their_defaults_and_each_instance_its_own_from_a_factory():
    assert (Route(1).note, Route(1).stops, Route(stops=[2], x=1).stops) == ("", [], [2])
    assert Route(1).stops is not Route(1).stops
    with pytest.raises(TypeError, match="'x'"):
        Route()
