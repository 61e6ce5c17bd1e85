"""Places in the kernel where a term does not mean what it seems to."""

from __future__ import annotations

import fnmatch
from collections.abc import Collection, Iterator, Sequence

from perfbpfd.probes.language import syntax
from perfbpfd.probes.sources.base import Site
from perfbpfd.probes.sources.terms import TASK_TERMS

# They fire in interrupts, or for somebody other than the task that happens to be running.
_FOR_OTHER_TASKS = (
    "timer", "*irq*", "*timer_expire*", "tcp_retransmit*", "tcp_receive_reset", "tcp_probe", "kfree_skb", "netif_*",
    "napi_*", "udp_fail_*", "block_rq_complete", "block_rq_error", "sched_wak*", "inet_sock_set_state",
)  # fmt: skip


def _runs_for_other_tasks(site: Site) -> bool:
    name = site.function.rpartition(":")[2]
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in _FOR_OTHER_TASKS)


def pitfalls(sites: Sequence[Site], terms: Collection[str], parts: Sequence[syntax.Expr]) -> Iterator[str]:
    """Warnings for a hook at these sites that uses these terms. `parts` are those of all the probe's expressions."""
    task_terms = ", ".join(sorted(TASK_TERMS.intersection(terms)))
    for site in sites:
        if task_terms and _runs_for_other_tasks(site):
            yield (
                f"{site.function} runs in interrupts or for other tasks, so {task_terms} may name a "
                "bystander; take the owner from an argument, as in unit(args.sk)"
            )
        if "sched_" in site.function and syntax.Argument("pid") in parts:
            yield "the scheduler's args.pid is a thread's id: it matches tid, not pid"
