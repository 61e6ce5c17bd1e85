"""On the host: print the rows of all platforms as one table."""

from rich import box
from rich.console import Console
from rich.table import Column, Table

LEGEND = """\
In this table, exact means that counts are equal or within their bounds, and that times are within 5%.
A figure "by" some label is printed as its total, and compared label by label."""


def print_load_table(rows_by_platform):
    numbers = [Column(name, justify="right") for name in ("perfbpfd", "reference")]
    table = Table("probe", "load", "figure", "on", *numbers, "from", "verdict", box=box.MARKDOWN)
    rows = [row | {"on": platform} for platform, rows in rows_by_platform.items() for row in rows]
    for row in sorted(rows, key=lambda row: (row["probe"], row["load"], row["figure"])):
        verdict = f"{row['verdict']}: {row['remark']}" if row["remark"] else row["verdict"]
        table.add_row(*(row[key] for key in ("probe", "load", "figure", "on", "ours", "reference", "source")), verdict)
    print()
    Console(width=1000, markup=False).print(table)
    print(LEGEND)
