"""The profiles for all clients, of the endpoint and of the control socket, within one bound on memory."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

from perfbpfd.base.errors import HostError
from perfbpfd.base.heap import release_memory
from perfbpfd.outputs.export.profile import Baseline, Profile
from perfbpfd.outputs.export.profile_formats import Encoded, Format, Writer

# Each request holds a thread, and then a body until that has been sent.
MOST_REQUESTS = 8
# The baselines of the open windows may have this many stacks together, unless there is only one.
MOST_STACKS_IN_WINDOWS = 500_000
_MOST_SECONDS_FOR_TURN = 120


class Busy(HostError):
    """A request is refused because of the others that are under way."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem, "try again when one has ended")


class ProfileSource:
    """`profile` is Engine.profile. Requests take turns to read and to encode a profile."""

    def __init__(self, profile: Callable[[str, float], Profile]) -> None:
        self._profile = profile
        self._room = threading.Semaphore(MOST_REQUESTS)
        self._turn = threading.Lock()
        self._baselines: dict[ProfileRequest, Baseline] = {}

    @contextlib.contextmanager
    def request(self, probe: str, older: float = 0.0) -> Iterator[ProfileRequest]:
        """Raises Busy."""
        if not self._room.acquire(blocking=False):
            raise Busy(f"{MOST_REQUESTS} requests for profiles are under way")
        request = ProfileRequest(probe, older)
        try:
            yield request
        finally:
            self._baselines.pop(request, None)
            self._room.release()

    @contextlib.contextmanager
    def _in_turn(self) -> Iterator[None]:
        if not self._turn.acquire(timeout=_MOST_SECONDS_FOR_TURN):
            raise HostError("other requests for profiles take too long")
        try:
            yield
        finally:
            release_memory()
            self._turn.release()

    def begin_window(self, request: ProfileRequest) -> None:
        """Have a request's profile count only from now. Raises Busy, NoProfile or HostError."""
        with self._in_turn():
            profile = self._profile(request.probe, request.older)
            held = sum(baseline.counted.stack_count for baseline in list(self._baselines.values()))
            if held and held + sum(1 for _ in profile.counted.items()) > MOST_STACKS_IN_WINDOWS:
                raise Busy("other requests with seconds take all the room for a profile this large")
            self._baselines[request] = profile.baseline()

    def _read(self, request: ProfileRequest) -> Profile:
        profile, baseline = self._profile(request.probe, request.older), self._baselines.pop(request, None)
        return profile.after(baseline) if baseline else profile

    def encode(self, request: ProfileRequest, format_: Format, write: Writer | None = None) -> Encoded:
        """A request's profile, as `Format.encode` gives it. Raises NoProfile or HostError."""
        with self._in_turn():
            return format_.encode(format_.tree(self._read(request)), write)


class ProfileRequest:
    """One client's request for the profile of a probe."""

    def __init__(self, probe: str, older: float) -> None:
        self.probe = probe
        self.older = older
