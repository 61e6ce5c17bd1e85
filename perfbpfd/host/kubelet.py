"""The names of pods and containers, as the kubelet spells them in its folders of logs.

    /var/log/pods/NAMESPACE_POD_UID/                       made before the pod's first process
    /var/log/containers/POD_NAMESPACE_CONTAINER-ID.log     a link into that, made just after the container has started

No name of Kubernetes has an underscore.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from perfbpfd.base.watcher import StopSignal
from perfbpfd.host.reading import link_target, names_in
from perfbpfd.kernel.inotify import NewNames

_NAME = r"[a-z0-9.-]"
_POD_FOLDER = re.compile(rf"({_NAME}{{1,63}})_({_NAME}{{1,253}})_([0-9a-f-]{{32,36}})")
_CONTAINER_LINK = re.compile(rf"{_NAME}+_{_NAME}+_({_NAME}+)-([0-9a-f]{{64}})\.log")
_LINK_TARGET = re.compile(rf"(?:.*/)?{_POD_FOLDER.pattern}/({_NAME}+)/[^/]+")
# A folder that does not exist cannot be watched, and is looked for this often.
_SECONDS_BETWEEN_LOOKS = 2.0


class Pod(NamedTuple):
    uid: str
    namespace: str
    name: str


class Container(NamedTuple):
    id: str
    name: str


class CutContainer(NamedTuple):
    """A container whose link was cut at 255 bytes, which leaves only the start of its id, or nothing."""

    pod_uid: str
    start_of_id: str
    name: str


Entry = Pod | Container | CutContainer


class KubeletFolders:
    """They lie in /var/log, or where PERFBPFD_KUBELET_LOGS says."""

    def __init__(self) -> None:
        logs = os.environ.get("PERFBPFD_KUBELET_LOGS") or "/var/log"
        self.pods, self.containers = os.path.join(logs, "pods"), os.path.join(logs, "containers")

    def _of_link(self, name: str) -> Iterator[Entry]:
        if whole := _CONTAINER_LINK.fullmatch(name):
            yield Container(whole[2], whole[1])
        # The link also tells of a pod whose folder lies elsewhere, by the kubelet's podLogsDir.
        if target := _LINK_TARGET.fullmatch(link_target(os.path.join(self.containers, name)) or ""):
            namespace, pod, uid, container = target.groups()
            yield Pod(uid, namespace, pod)
            if not whole:
                yield CutContainer(uid, name.removesuffix(".log")[len(f"{pod}_{namespace}_{container}-") :], container)

    def _entries(self, names: Iterable[tuple[str, str]]) -> list[Entry]:
        entries: list[Entry] = []
        for folder, name in names:
            if folder == self.containers:
                entries += self._of_link(name)
            elif pod := _POD_FOLDER.fullmatch(name):
                entries.append(Pod(pod[3], pod[1], pod[2]))
        return entries

    def read(self) -> list[Entry]:
        """What is there now. Raises ProbeError."""
        return self._entries((folder, name) for folder in (self.pods, self.containers) for name in names_in(folder))

    def changes(self, stop: StopSignal) -> Iterator[list[Entry]]:
        """For a Watcher. At each change: what has appeared, even if it has gone again, and then all that is there."""
        with contextlib.closing(NewNames()) as new_names:
            watched: dict[str, int] = {}
            while True:
                watched_before, watched = watched, {}
                for folder in (self.pods, self.containers):
                    with contextlib.suppress(FileNotFoundError):
                        new_names.watch(folder)
                        watched[folder] = os.stat(folder).st_ino
                appeared = list(new_names.read())
                if appeared or watched != watched_before:
                    yield [*self._entries(appeared), *self.read()]
                if not stop.wait_for_any([new_names.fd], _SECONDS_BETWEEN_LOOKS):
                    return
