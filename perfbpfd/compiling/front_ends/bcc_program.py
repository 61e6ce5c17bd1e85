"""The front end for a user's own C, which bcc compiles."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import field, replace

from perfbpfd.base.frozen import frozen
from perfbpfd.compiling.compiler.plan import Plan
from perfbpfd.compiling.front_ends.build import Build
from perfbpfd.compiling.front_ends.exports import exported_parts, record_sizes
from perfbpfd.compiling.loaders.bytecode import Bytecode
from perfbpfd.compiling.loaders.short_records import with_sender
from perfbpfd.compiling.loaders.tables import Table, describe_exports
from perfbpfd.probes.config.spec import ProgramSpec
from perfbpfd.running.parts.programs import ProgramMaps


@frozen
class _BccBuild(Build):
    """bcc numbers a program's tables in order, but from a number that differs between its releases."""

    # As bcc has made them.
    functions: Mapping[str, Bytecode] = field(default_factory=dict)
    tables: Sequence[Table] = ()

    def numbered_like(self, placeholders: Collection[int]) -> Build:
        own = sorted(table.placeholder for table in self.tables)
        if len(placeholders) != len(own) or sorted(placeholders) == own:
            return self
        new = dict(zip(own, sorted(placeholders), strict=True))
        code = {name: replace(each, code=bytes(each.patched(new))) for name, each in self.functions.items()}
        tables = [replace(table, placeholder=new[table.placeholder]) for table in self.tables]
        return build_bcc_program(self.plan, code, tables)


def build_bcc_program(plan: Plan, functions: Mapping[str, Bytecode], tables: Sequence[Table]) -> Build:
    """The build for the functions and tables that bcc has made. Raises ProbeError."""
    assert isinstance(plan.spec.body, ProgramSpec)
    maps = {table.placeholder: table.spec for table in tables}
    exports = describe_exports(plan.spec.body, tables)
    readers = list(exported_parts(plan.spec, exports, maps))
    code, maps = with_sender(functions, maps, record_sizes(readers))
    plan, parts = plan.with_warnings(exports.warnings), (ProgramMaps(maps), *readers)
    return _BccBuild(plan, code, parts, depends_on_files=True, functions=functions, tables=tables)
