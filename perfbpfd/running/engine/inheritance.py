"""Carrying a bundled probe's totals over an upgrade that has changed the shapes of its metrics."""

from __future__ import annotations

from perfbpfd.base.errors import Gap
from perfbpfd.running.context import Context
from perfbpfd.running.engine.deployment import Deployment
from perfbpfd.running.state.journal import Tally


def _pass_on(probe: str, former: Deployment, heir: Deployment, context: Context, is_last: bool) -> None:
    def pay() -> None:
        former.read_totals()
        context.estate.take_stock(former.totals)
        context.estate.pay_out(heir.totals, context.now())
        context.estate.pay_books(probe, former.totals, heir.totals, is_last)

    context.loop.call(pay)


def before_switch(probe: str, former: Deployment, heir: Deployment, context: Context) -> None:
    """Give the new metrics what the former have so far, so that no scrape sees a total fall."""
    _pass_on(probe, former, heir, context, is_last=False)
    heir.journal.add({Tally.MISSED: former.misses.total()})
    for reason, gaps in former.totals.gaps.counts.items():
        heir.totals.gaps.count(Gap(reason), gaps)


def after_switch(probe: str, former: Deployment, heir: Deployment, context: Context) -> None:
    """Detach the former hooks, and pass on what they have counted since. Companions take their shares as they start."""
    hooks, former.hooks = former.hooks, None
    former.retire_hooks(hooks)
    _pass_on(probe, former, heir, context, is_last=True)
