"""A name that a session has given to a Dask cluster: its connection, and its devices."""

from __future__ import annotations

import itertools
import os
import threading
from typing import TYPE_CHECKING, Any

from nbcancel import variables
from nbcancel._util import Duration, spawn
from nbcancel.cancel import DeviceLost, call_interruptibly
from nbcancel.steps import Step

from .connection import Connection, Site
from .remote_device import RemoteDevice
from .target import Target, check_name, read_target

if TYPE_CHECKING:
    from nbcancel.devices.session import Session

_CONNECT_SECONDS = 60


def connect(session: Session, where: Any, name: str, keep_alive: Duration | None) -> None:
    session.check_open()
    check_name(name)
    cluster = Cluster(session, name, read_target(where, keep_alive))
    try:
        cluster.open()
        with session._lock:
            session.check_open()
            old = _find(session, name)
            cluster.register(old)
    except BaseException:
        cluster.close("connecting failed")
        raise
    if old:
        old.close(f"{name} was connected anew, to {cluster.target.address}")
    session.notify()


def disconnect(session: Session, name: str) -> None:
    session.check_open()
    with session._lock:
        cluster = _find(session, name)
        if cluster is None:
            names = [key for key in list(session.devices_by_name) if _find(session, key)]
            raise ValueError(
                f"no cluster is connected as {name!r}; connected: {', '.join(names) or 'none'}"
            )
        cluster.unregister()
    cluster.close(f"{name} was disconnected")
    session.notify()


def _find(session: Session, name: object) -> Cluster | None:
    device = session.devices_by_name.get(name) if isinstance(name, str) else None
    return device.cluster if isinstance(device, RemoteDevice) and device.number is None else None


class Cluster:
    def __init__(self, session: Session, name: str, target: Target) -> None:
        self.session = session
        self.name = name
        self.target = target
        self.environment = dict(os.environ)
        self.why_closed: str | None = None
        self.connection = Connection(target, self._on_change, [], check=True)
        self.devices = {name: RemoteDevice(self)}
        self._lock = threading.RLock()
        self._is_registered = False
        self._told: Connection | None = None
        variables.process.far_devices.add(name)

    def open(self) -> None:
        connection = self.connection
        connection.start()
        for _ in range(10 * _CONNECT_SECONDS):  # only the main thread can be woken from a wait
            if call_interruptibly(connection.settled.wait, 0.1):
                break
        if connection.lost or not connection.is_listed:
            why = connection.lost or f"there was no answer in {_CONNECT_SECONDS} s"
            error = RuntimeError if connection.loss == "setup" else ConnectionError
            raise error(f"cannot connect {self.name}: {why}")

    def register(self, predecessor: Cluster | None) -> None:
        """Give the session these devices. ``--setup`` cells stay with the name."""
        if predecessor:
            predecessor.unregister()
        with self._lock:
            for name, device in self.devices.items():
                if predecessor and name in predecessor.devices:
                    device.setups.update(predecessor.devices[name].setups)
            self.session.devices_by_name.update(self.devices)
            self._is_registered = True

    def unregister(self) -> None:
        with self._lock:
            self._is_registered = False
            for name in self.devices:
                self.session.devices_by_name.pop(name, None)

    def ensure_connected(self, step: Step | None) -> None:
        """Connect again, without waiting, if need be. An expired lease is first reported, once."""
        connection = self.connection
        if connection.pid != os.getpid():  # the parent goes on using its own lease
            self._lock = threading.RLock()
            self._reconnect(connection, release_old=False)
        elif self.why_closed:
            raise DeviceLost(self.why_closed)
        elif connection.lost:
            connection.over.wait(5)
            if connection.loss == "lease" and self._told is not connection:
                self._told = connection
                raise DeviceLost(
                    f"{self.name} was lost, with all that lived there, because {connection.lost}. "
                    "Your notebook's variables are unchanged. The next step gets a fresh context."
                )
            self._reconnect(connection, release_old=True)
        elif step and connection.is_silent:
            step.note(f"{self.name} is not answering; {step.title} waits for it.")
        elif step and connection.is_listed and not connection.sites and step.device == self.name:
            step.note(f"{self.name} has no Dask worker; {step.title} waits for one to join.")

    def count_as_told(self, connection: Connection) -> None:
        if connection.lost:
            self._told = connection

    def take_over(self) -> None:
        """In a resumed snapshot, which has lost the relay: free what the old kernel had there."""
        if self.connection.pid != os.getpid() and not self.why_closed:
            self._lock = threading.RLock()
            self._reconnect(self.connection, release_old=True)

    def close(self, reason: str) -> None:
        with self._lock:
            if self.why_closed:
                return
            self.why_closed = reason
        used = [device for device in self.devices.values() if device.pool.workers]
        for thread in [spawn("retire", device.retire, reason) for device in used]:
            thread.join()
        self.connection.release(reason)

    def _reconnect(self, old: Connection, release_old: bool) -> None:
        with self._lock:
            if self.connection is old and not self.why_closed:
                stale = [old.token] * release_old
                connection = Connection(self.target, self._on_change, stale, check=False)
                self.connection = connection
                try:
                    connection.start()
                except OSError:
                    self.connection = old
                    raise

    def _on_change(self, connection: Connection) -> None:
        if connection is not self.connection:
            return
        with self._lock:
            self._number(connection.sites)
            devices = list(self.devices.values())
        for device in devices:
            if connection.lost and device.steps():
                self._told = connection  # those steps are about to be
            device.adapt()
        self.session.notify()

    def _number(self, sites: dict[str, Site]) -> None:
        """A Dask worker keeps its number. A newcomer takes its namesake's, or the lowest free."""
        numbered = [device for device in self.devices.values() if device.site]
        known = {device.site.name: device for device in numbered if device.site}
        for site in sites.values():
            device = known.get(site.name)
            if device and not device.sites():
                device.site = site
        placed = {device.site for device in numbered}
        vacant = (device for device in numbered if not device.sites())
        fresh = (RemoteDevice(self, number) for number in itertools.count(len(numbered)))
        newcomers = [site for site in sites.values() if site not in placed]
        for site, device in zip(newcomers, itertools.chain(vacant, fresh), strict=False):
            device.site = site
            self.devices = {**self.devices, device.name: device}
            if self._is_registered:
                self.session.devices_by_name[device.name] = device
