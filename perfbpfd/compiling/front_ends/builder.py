"""Giving each plan to its front end."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping, Sequence

from perfbpfd.base.errors import ProbeError
from perfbpfd.compiling.compiler.description import LOSSES
from perfbpfd.compiling.compiler.failures import failing_alone
from perfbpfd.compiling.compiler.plan import Plan
from perfbpfd.compiling.front_ends.bcc_program import build_bcc_program
from perfbpfd.compiling.front_ends.build import Build
from perfbpfd.compiling.front_ends.generated import build_generated, parts_that_read
from perfbpfd.compiling.loaders import generated, user_program
from perfbpfd.compiling.loaders.bytecode import Bytecode
from perfbpfd.compiling.loaders.cache import Cache
from perfbpfd.compiling.loaders.objects.relocated import Relocated
from perfbpfd.compiling.loaders.toolchain import CompileError, Compiler
from perfbpfd.host import privileges
from perfbpfd.host.facts import Facts
from perfbpfd.probes.config.spec import HookSpec, ObjectSpec, ProbeSpec, ProgramSpec
from perfbpfd.reading.readers.shapes import MetricShape, generated_shapes
from perfbpfd.running.parts.base import Part
from perfbpfd.running.state.descriptions import MapsDescription


class Builder:
    """Builds plans. It remembers code for as long as some probe uses it, so planning again needs no compiler."""

    def __init__(self, cache: Cache, cancelled: threading.Event | None = None) -> None:
        """Once `cancelled` is set, a running compiler is killed and `build` raises Stopped."""
        self._cache = cache
        self._cancelled = cancelled
        # By each probe's name: the code of its bodies, or its user's program.
        self._generated: dict[str, dict[str, bytes]] = {}
        self._programs: dict[str, user_program.Compiled] = {}
        # Or its object, with the content and the kernel's modules that it was relocated for.
        self._objects: dict[str, tuple[object, Relocated]] = {}

    def keep_only(self, names: Iterable[str]) -> None:
        """Forget the code of all probes but these."""
        kept = set(names)
        self._generated = {name: code for name, code in self._generated.items() if name in kept}
        self._programs = {name: compiled for name, compiled in self._programs.items() if name in kept}
        self._objects = {name: relocated for name, relocated in self._objects.items() if name in kept}

    def build(self, plans: Sequence[Plan]) -> list[Build | ProbeError]:
        """A result for each plan, in their order. Raises HostError if bcc is needed and cannot be run."""
        compiler = Compiler(self._cancelled)
        bodies = [body for plan in plans if plan.arena for body in plan.bodies]
        remembered = {body: code for of_probe in self._generated.values() for body, code in of_probe.items()}
        code = generated.code_of(bodies, remembered, self._cache, compiler)
        results: list[Build | ProbeError] = []
        for plan in plans:
            try:
                with failing_alone(plan.spec):
                    if not isinstance(plan.spec.body, ProgramSpec):
                        results.append(self._build_generated(plan, code))
                    elif plan.spec.body.object:
                        results.append(self._build_object(plan, plan.spec.body, plan.spec.body.object))
                    else:
                        results.append(self._build_bcc_program(plan, plan.spec.body, compiler))
            except ProbeError as error:
                results.append(error)
        return results

    def _build_generated(self, plan: Plan, all_code: Mapping[str, bytes | CompileError]) -> Build:
        own_code = {}
        for body in plan.bodies:
            code = all_code[body]
            if isinstance(code, CompileError):
                raise generated.explain(code)
            own_code[body] = code
        self._generated[plan.spec.name] = own_code
        return build_generated(plan, {body: Bytecode(code) for body, code in own_code.items()})

    def _build_bcc_program(self, plan: Plan, program: ProgramSpec, compiler: Compiler) -> Build:
        name = plan.spec.name
        compiled = user_program.compile_program(program, self._cache, compiler, previous=self._programs.get(name))
        self._programs[name] = compiled
        code = {function: compiled.function(function, targets.place) for function, targets in program.hooks}
        return build_bcc_program(plan, code, compiled.tables)

    def _build_object(self, plan: Plan, program: ProgramSpec, compiled: ObjectSpec) -> Build:
        # Imported here, so that a daemon without objects does without their memory.
        from perfbpfd.compiling.front_ends.objects import build_object
        from perfbpfd.compiling.loaders.objects.relocation import relocate

        name, inputs = plan.spec.name, (compiled.content, Facts().loaded_modules)
        if name not in self._objects or self._objects[name][0] != inputs:
            self._objects[name] = inputs, relocate(program.path, compiled)
        return build_object(plan, program, compiled, self._objects[name][1])


def preview(plan: Plan) -> Build | ProbeError | None:
    """A build that tells what a probe would take, made with the least work. None if that needs privileges."""
    if plan.arena:
        return build_generated(plan, {})
    return Builder(Cache(None)).build([plan])[0] if privileges.may_trace() else None


def shapes_without_build(spec: ProbeSpec) -> Sequence[MetricShape] | None:
    """The shapes of a probe's metrics, if its spec is enough to know them."""
    return generated_shapes(spec) if isinstance(spec.body, HookSpec) else None


def books_before_first_run(spec: ProbeSpec) -> tuple[dict[str, int], dict[str, int]]:
    """The books that a probe is sure to keep, and its lost hits by reason, all at 0."""
    if not isinstance(spec.body, HookSpec):
        return {}, {}
    books = ["hits", "recorded", "filtered", "pending", "series"]
    if spec.event_fields:
        books += ["events_delivered", "events_lost"]
    return dict.fromkeys(books, 0), {reason.value: 0 for reason in LOSSES}


def stored_parts(description: MapsDescription, shapes: Sequence[MetricShape], build: Build | None) -> Sequence[Part]:
    """The parts that can read the maps which the last daemon left, in the place of the build's own.

    An arena is read as it is described. Other metrics need a build that has the same maps.
    """
    parts = parts_that_read(description.arena, description.specs, shapes) if description.arena else []
    if build and build.description.specs == description.specs:
        described = {part.name for part in parts}
        parts += (part for part in build.parts if part.shapes and part.name not in described)
    return parts
