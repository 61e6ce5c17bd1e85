"""Parsing /proc/PID/maps."""

import random

from perfbpfd.host import maps

PAGE = 4096
# Each one's device, inode and path. The last three are no named files.
BEHIND = (
    ("fe:00", 12, "/usr/bin/server"),
    ("fe:00", 123, "/usr/lib/a library.so"),
    ("103:02", 12, "/opt/other"),
    ("00:0f", 7, "/anon_hugepage (deleted)"),
    ("00:00", 0, ""),
    ("00:00", 0, "[anon:jit]"),
)


def test_a_file_has_moved_code_if_other_code_comes_right_before_a_later_part_of_it():
    rng, found = random.Random(26), 0
    for _ in range(500):
        rows = [(rng.choice(("r--p", "r-xp")), rng.choice((0, 0, PAGE)), rng.choice(BEHIND)) for _ in range(7)]
        text = "".join(
            f"{n * PAGE:08x}-{(n + 1) * PAGE:08x} {access} {offset:08x} {device} {inode}    {path}\n"
            for n, (access, offset, (device, inode, path)) in enumerate(rows)
        )
        true = []
        for n in range(1, len(rows)):
            (access, _, before), (_, offset, file) = rows[n - 1], rows[n]
            follows_other_code = access == "r-xp" and before in BEHIND[3:] and before != file
            if follows_other_code and file[1] and (offset or file in (row[2] for row in rows[:n])):
                true.append((n * PAGE, offset, file[1], file[2].removesuffix(maps.DELETED)))
        moved = [mapping for mapping, _ in maps.moved_code(text.encode())]
        assert [(each.start, each.offset, each.inode, each.path) for each in moved] == true, text
        found += len(true)
    assert found > 100
