"""The front end for a compiled object, which libbpf has relocated."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import replace

from perfbpfd.base.errors import ProbeError, Reason
from perfbpfd.compiling.compiler.plan import Plan
from perfbpfd.compiling.front_ends.build import Build
from perfbpfd.compiling.front_ends.exports import exported_parts, record_sizes
from perfbpfd.compiling.loaders.objects import usdt
from perfbpfd.compiling.loaders.objects.code import ObjectCode
from perfbpfd.compiling.loaders.objects.constants import contents_with
from perfbpfd.compiling.loaders.objects.maps import ObjectMaps
from perfbpfd.compiling.loaders.objects.relocated import Relocated, RelocatedMap
from perfbpfd.compiling.loaders.objects.types import tables_of
from perfbpfd.compiling.loaders.short_records import with_sender
from perfbpfd.compiling.loaders.tables import describe_exports, for_this_host
from perfbpfd.host.btf import Btf
from perfbpfd.kernel import bpf
from perfbpfd.probes.config.spec import ObjectSpec, ProgramSpec
from perfbpfd.probes.sources.base import AttachPoint
from perfbpfd.probes.sources.sections import read_section
from perfbpfd.running.parts.programs import ProgramMaps, Starters


def _spec(wanted: RelocatedMap, contents: Mapping[str, bytes]) -> bpf.MapSpec:
    if wanted.spec.type == bpf.MAP_STRUCT_OPS:
        message = f"{wanted.spec.name} is a struct_ops map, which would change how the kernel works"
        raise ProbeError(Reason.UNSUPPORTED, message, "remove it from the object")
    content = contents.get(wanted.section)
    beginning = hashlib.sha256(content).hexdigest()[:16] if content else ""
    # libbpf names a section's map after the address at which it had the object.
    return for_this_host(replace(wanted.spec, name=wanted.section or wanted.spec.name, beginning=beginning))


def _callers_point(callee: str, relocated: Relocated, code: Mapping[str, ObjectCode], plan: Plan) -> AttachPoint:
    """The point of a hook whose program has a table with this one in it. A tail call stays within one type."""
    tables = {placeholder for placeholder, each in enumerate(relocated.maps) if callee in each.slots.values()}
    hooks = [hook for group in plan.groups for hook in group.hooks]
    callers = (hook for hook in hooks if not tables.isdisjoint(code[hook.body].placeholders()))
    return next(callers, hooks[0]).point


def build_object(plan: Plan, program: ProgramSpec, compiled: ObjectSpec, relocated: Relocated) -> Build:
    """Set an object's constants, and describe its code and its parts. Raises ProbeError."""
    btf, sections = Btf.from_bytes(relocated.btf), dict(compiled.sections)
    contents = contents_with((*compiled.constants, *plan.kernel_addresses), relocated.maps, btf)
    specs = {placeholder: _spec(each, contents) for placeholder, each in enumerate(relocated.maps)}
    tables = list(tables_of(relocated.maps, specs, btf, dict(compiled.record_types)))
    arguments = next(
        (usdt.ArgumentsTable.of(each, relocated.libbpf_version) for each in tables if each.name == usdt.TABLE_NAME),
        None,
    )
    placeholders = {each.fd: placeholder for placeholder, each in enumerate(relocated.maps)}

    def code_of(name: str) -> ObjectCode:
        kind, _ = read_section(sections[name])
        code = ObjectCode.of(name, relocated, btf, compiled.licence, kind.flags if kind else 0, arguments)
        return replace(code, code=bytes(code.patched(placeholders)))

    called = {name for each in relocated.maps if each.spec.type == bpf.MAP_PROG_ARRAY for name in each.slots.values()}
    code = {name: code_of(name) for name in {*plan.bodies, *compiled.starters, *called}}
    warnings = [warning for name, warning in compiled.unattached if name not in called]
    pinned = (each.spec.name for each in relocated.maps if each.was_to_be_pinned)
    warnings += (f"{name} is not pinned: it is this probe's own" for name in pinned)
    if program.exporter:
        # Imported here, so that a daemon without such a probe does without its memory.
        from perfbpfd.compiling.front_ends.exporter import exporter_parts

        readers = list(exporter_parts(program.exporter, specs, plan.spec.pages_per_ring))
    else:
        exports = describe_exports(program, tables)
        readers = list(exported_parts(plan.spec, exports, specs))
        warnings += exports.warnings
    code, specs = with_sender(code, specs, record_sizes(readers))
    callees = {name: (code[name], _callers_point(name, relocated, code, plan)) for name in called}
    maps = ProgramMaps(specs, ObjectMaps(relocated.maps, relocated.btf, contents, callees).create)
    parts = (maps, Starters([code[name] for name in compiled.starters]), *readers)
    return Build(plan.with_warnings(warnings), code, parts, depends_on_modules=True, depends_on_files=True)
