"""What all tiers share: the compile cache, the division of tests among guests, and the ban on skipping."""

import os

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--share",
        metavar="N/COUNT",
        help="this is the Nth of COUNT guests, which divide the tests marked one_kernel among them",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "one_kernel(n): any one kernel will do; of several guests, the nth runs it")
    config.addinivalue_line("markers", "long: too long for `make test`; guests that share their tests leave it out")


def pytest_collection_modifyitems(config, items):
    """Deselect the tests that another guest runs, and the long ones."""
    if not config.getoption("--share"):
        return
    number, count = map(int, config.getoption("--share").split("/"))

    def is_ours(item):
        marker = item.get_closest_marker("one_kernel")
        return not item.get_closest_marker("long") and (marker is None or min(marker.args[0], count) == number)

    config.hook.pytest_deselected(items=[item for item in items if not is_ours(item)])
    items[:] = filter(is_ours, items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"a skipped test is a failure in CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session", autouse=True)
def shared_compile_cache(tmp_path_factory):
    """Every daemon of this run keeps its compiled programs in one folder, which starts empty."""
    base = tmp_path_factory.getbasetemp()
    # Each worker of pytest-xdist has a folder within that of the run.
    cache = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compile-cache"
    cache.mkdir(mode=0o700, exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CACHE_DIRECTORY", str(cache))
        yield
