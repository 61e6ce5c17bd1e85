"""What the tests of following files and processes share: the program `lives`, and looks at one probe."""

from tests.support.daemon import wait_for


def gaps(engine):
    [probe] = engine.snapshot().probes
    return {reason: count for reason, count in probe.gaps.items() if count}


def hits(engine):
    return engine.snapshot().probes[0].books["hits"]


def hooks(engine):
    """The names of the one probe's hooks, once the worker has done what it was doing."""

    def names():
        [supervised] = engine._supervisor.probes.values()
        deployment = supervised.probe._deployment
        return deployment.hooks.names if deployment and deployment.hooks else []

    return engine._worker.submit(names).result()


def wait_for_hooks(engine, count):
    wait_for(lambda: len(hooks(engine)) == count, lambda: f"{count} hooks, with {hooks(engine)}")


def catch_up(engine):
    """Returns when the engine has acted on all that the kernel has told it so far."""
    follower = engine._follower._binaries

    def has_caught_up():
        return not follower._news and follower._look_wanted_at is None

    for _ in range(2):
        # What the worker does about the first news may bring more.
        engine._worker.submit(lambda: follower.listener.catch_up(60)).result()
    wait_for(lambda: engine._worker.submit(has_caught_up).result())


def go_on(process):
    """Let a paused program run to its next `wait`."""
    process.stdin.write("\n")
    process.stdin.flush()
    assert process.stdout.readline() == "waiting\n"
