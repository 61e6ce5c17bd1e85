"""The names of pods and containers, for labels and for the maps in which filters look them up."""

from __future__ import annotations

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable

from perfbpfd.base.clock import Clock
from perfbpfd.base.errors import ProbeError
from perfbpfd.host import quiet_maps
from perfbpfd.host.kubelet import Container, CutContainer, Entry, KubeletFolders, Pod
from perfbpfd.kernel import bpf
from perfbpfd.probes.language import pods
from perfbpfd.reading.readers.base import NameNotReady, V, remember
from perfbpfd.reading.readers.lookup import Lookup

# Hits stay in the kernel for up to this many seconds, while the name of their pod or container may still appear.
NAME_PATIENCE = 60.0
# An event holds up others while it waits.
_BRIEF_PATIENCE = 2.0
# Less of an id could well be that of the pod's sandbox too.
_SHORTEST_START_OF_ID = 6

log = logging.getLogger(__name__)


class PodNames:
    """Remembers what the kubelet's folders have shown, also after a pod has gone. Any thread may use this."""

    def __init__(self, clock: Clock) -> None:
        self.folders = KubeletFolders()
        # Called when a name has appeared for which hits have waited in vain.
        self.on_late_name: Callable[[], object] = lambda: None
        self._clock = clock
        self._news = threading.Condition()
        # By their ids, the latest last.
        self._pods: OrderedDict[str, Pod] = OrderedDict()
        self._containers: OrderedDict[str, str] = OrderedDict()
        self._cut_containers: OrderedDict[str, frozenset[CutContainer]] = OrderedDict()
        # For each id that has no name, when it was first asked for.
        self._missed_since: OrderedDict[str, float] = OrderedDict()
        # The probes' maps, each with the keys that it has.
        self._maps: dict[bpf.Map, set[bytes]] = {}
        self._writing_maps = threading.Lock()
        # It gives no answers, since a reading of the folders teaches this object all names at once.
        self.lookup: Lookup[str, None] = Lookup("pods", lambda ids: self._read_folders())
        self._has_warned = False

    def learn(self, entries: Iterable[Entry]) -> None:
        with self._news:
            for entry in entries:
                match entry:
                    case Pod(uid):
                        remember(self._pods, uid, entry)
                    case Container(container_id, name):
                        remember(self._containers, container_id, name)
                    case CutContainer(uid):
                        remember(self._cut_containers, uid, self._cut_containers.get(uid, frozenset()) | {entry})
            named = [each for each in self._missed_since if each in self._pods or each in self._containers]
            waits = [self._clock.now() - self._missed_since.pop(each) for each in named]
            self._news.notify_all()
        self._fill_maps()
        if any(wait >= NAME_PATIENCE for wait in waits):
            self.on_late_name()

    def _read_folders(self) -> tuple[()]:
        try:
            self.learn(self.folders.read())
        except (OSError, ProbeError) as error:
            log.warning("cannot read the names of pods: %s", error)
        return ()

    def _await(self, id_: str, look_up: Callable[[], V | None], may_wait: bool) -> V | None:
        """What `look_up` finds, or None if it is too late for that. Raises NameNotReady unless it may wait."""
        with self._news:
            if (found := look_up()) is not None:
                return found
            if id_ not in self._missed_since:
                remember(self._missed_since, id_, self._clock.now())
            waited = self._clock.now() - self._missed_since[id_]
            if waited >= (_BRIEF_PATIENCE if may_wait else NAME_PATIENCE):
                return None
            self.lookup.ask(id_)
            if not may_wait:
                raise NameNotReady
            self._news.wait_for(lambda: look_up() is not None, _BRIEF_PATIENCE - waited)
            return look_up()

    def pod(self, uid: str, may_wait: bool) -> tuple[str, str] | None:
        """Its namespace and its name, or None if those are not known."""
        pod = self._await(uid, lambda: self._pods.get(uid), may_wait)
        if pod is None and not self._has_warned:
            self._has_warned = True
            log.warning("%s does not name the pod %s; is that the kubelet's folder?", self.folders.pods, uid)
        return pod and (pod.namespace, pod.name)

    def _container(self, uid: str, container_id: str) -> str | None:
        cut = (each for each in self._cut_containers.get(uid, ()) if len(each.start_of_id) >= _SHORTEST_START_OF_ID)
        names = (each.name for each in cut if container_id.startswith(each.start_of_id))
        return self._containers.get(container_id) or next(names, None)

    def container(self, uid: str, container_id: str, may_wait: bool) -> str | None:
        """Its name, or None if that is not known. The kubelet gives a pod's sandbox none, so that one's is empty."""
        if self.pod(uid, may_wait) is None:
            return self._container(uid, container_id)
        name = self._await(container_id, lambda: self._container(uid, container_id), may_wait)
        with self._news:
            may_be_another = any(
                len(each.start_of_id) < _SHORTEST_START_OF_ID for each in self._cut_containers.get(uid, ())
            )
            has_waited = self._clock.now() - self._missed_since.get(container_id, float("inf")) >= NAME_PATIENCE
            sees_links = bool(self._containers or self._cut_containers)
            is_sandbox = has_waited and sees_links and not may_be_another
        return name or ("" if is_sandbox else None)

    def add_map(self, names: bpf.Map) -> None:
        """Keep the latest pods in a probe's map, from now on. It may have those of the last daemon."""
        stored = dict(quiet_maps.items(names))
        with self._writing_maps:
            self._maps[names] = set(stored)
        self._read_folders()

    def remove_map(self, names: bpf.Map) -> None:
        with self._writing_maps:
            self._maps.pop(names, None)

    def _fill_maps(self) -> None:
        with self._writing_maps:
            if not self._maps:
                return
            with self._news:
                latest = list(self._pods.values())[-pods.MOST_PODS :]
            wanted = {key: pod for pod in latest for key in pods.keys_of(pod.uid)}
            for names, keys in self._maps.items():
                spare = keys - wanted.keys()
                for key in wanted.keys() - keys:
                    if len(keys) >= pods.MAP_ENTRIES:
                        quiet_maps.editor(names).delete(old := spare.pop())
                        keys.remove(old)
                    quiet_maps.editor(names).update(key, pods.value_of(wanted[key].namespace, wanted[key].name))
                    keys.add(key)

    def close(self, patience: float) -> None:
        self.lookup.close(patience)
