"""The event loop."""

from perfbpfd.base.clock import Clock
from perfbpfd.base.loop import Loop
from perfbpfd.base.threads import start_thread
from tests.support.daemon import PATIENCE


def test_a_job_that_is_posted_just_after_the_others_were_taken_still_runs():
    class StoppingClock(Clock):
        """A loop without timers reads its clock once per turn, between taking the posted jobs and running them."""

        def now(self):
            loop.stop()
            return super().now()

    loop = Loop(StoppingClock())
    loop.post(lambda: None)
    thread = start_thread("loop", loop.run)
    thread.join(PATIENCE)
    assert not thread.is_alive()
    loop.close()
