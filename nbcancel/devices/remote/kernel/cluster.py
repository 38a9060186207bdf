"""A name that a session has given to a Dask cluster: its connection, and its devices."""

from __future__ import annotations

import itertools
import os
import threading
from typing import cast

from nbcancel import variables
from nbcancel._util import Participant, Recovery, debug, participants, spawn
from nbcancel.cancel import DeviceLost, call_interruptibly
from nbcancel.devices.remote.target import Target
from nbcancel.steps import BaseSession, Step

from .connection import Connection, Site
from .remote_device import RemoteDevice, describe_variables
from .workload import Survey

_CONNECT_SECONDS = 60


def disconnect(session: BaseSession, name: str, session_lock: threading.RLock) -> None:
    session.check_open()
    with session_lock:
        cluster = _find(session, name)
        if cluster is None:
            names = ", ".join(key for key in list(session.devices_by_name) if _find(session, key))
            raise ValueError(f"no cluster is connected as {name!r}; connected: {names or 'none'}")
        cluster.unregister()
    cluster.close(f"{name} was disconnected")
    session.notify()


def _find(session: BaseSession, name: object) -> Cluster | None:
    device = session.devices_by_name.get(name) if isinstance(name, str) else None
    if isinstance(device, RemoteDevice) and device.number is None:
        return cast("Cluster", device.cluster)
    return None


class Cluster(Participant):
    """Keeps a connection, making a new one after a loss, and a device for each Dask worker."""

    def __init__(self, session: BaseSession, name: str, target: Target) -> None:
        self.session = session
        self.name = name
        self.target = target
        self.environment = dict(os.environ)
        self.why_closed: str | None = None
        self.connection = Connection(target, self._on_change, self._survey, [], check=True)
        self.devices: dict[str, RemoteDevice] = {name: RemoteDevice(self)}
        self._lock = threading.RLock()
        self._is_registered = False
        self._told: Connection | None = None
        variables.process.far_devices.add(name)
        participants.add(self)

    def connect(self, session_lock: threading.RLock) -> None:
        """Open the connection, and replace the cluster that has the name, if there is one."""
        try:
            self._open()
            with session_lock:
                self.session.check_open()
                self._register(old := _find(self.session, self.name))
        except BaseException:
            self.close("connecting failed")
            raise
        if old:
            old.close(f"{self.name} was connected again, to {self.target.address}")
        self.session.notify()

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
                    f"{self.name} was lost, with all that ran there, because {connection.lost}. "
                    f"{describe_variables(connection)} The cluster reconnects when next used."
                )
            self._reconnect(connection, release_old=True)
        elif step and connection.is_silent:
            step.note(f"{self.name} is not answering; {step.title} waits for it.")

    def count_as_told(self, connection: Connection) -> None:
        if connection.lost:
            self._told = connection

    def before_recovery(self, recovery: Recovery) -> None:
        """Disconnect before a restart, or the cluster would wait for the lease to run out."""
        if recovery.restarts and self._is_registered and self.connection.pid == os.getpid():
            self.unregister()
            self.close(f"{self.name} was disconnected")

    def after_recovery(self, recovery: Recovery) -> None:
        """A snapshot has lost the relay: connect again, and free what the old kernel had there."""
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

    def _open(self) -> None:
        connection = self.connection
        connection.start()
        for _ in range(10 * _CONNECT_SECONDS):  # only the main thread can be woken from a wait
            if call_interruptibly(connection.settled.wait, 0.1):
                break
        if connection.lost or not connection.is_listed:
            why = connection.lost or f"there was no answer in {_CONNECT_SECONDS} s"
            error = RuntimeError if connection.loss == "setup" else ConnectionError
            raise error(f"cannot connect {self.name}: {why}")

    def _register(self, predecessor: Cluster | None) -> None:
        """Give the session these devices. ``--setup`` cells stay with the name."""
        if predecessor:
            predecessor.unregister()
        with self._lock:
            for name, device in self.devices.items():
                if predecessor and name in predecessor.devices:
                    device.setups.update(predecessor.devices[name].setups)
                    device.find_renewed = predecessor.devices[name].find_renewed
            self.session.devices_by_name.update(self.devices)
            self._is_registered = True

    def _reconnect(self, old: Connection, release_old: bool) -> None:
        with self._lock:
            if self.connection is old and not self.why_closed:
                debug("connecting %s again", self.name)
                stale = [old.token] * release_old
                self.connection = Connection(
                    self.target, self._on_change, self._survey, stale, check=False
                )
                try:
                    self.connection.start()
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

    def _survey(self) -> Survey:
        surveys = [d.survey() for d in self.devices.values() if d.pool.workers or d.number is None]
        addresses = {address for survey in surveys for address in survey.addresses}
        return Survey(addresses, max(s.threads for s in surveys), any(s.has_steps for s in surveys))

    def _number(self, sites: dict[str, Site]) -> None:
        """Number the Dask workers. A newcomer takes its namesake's number, or the lowest free."""
        numbered = [device for device in self.devices.values() if device.site]
        known = {device.site.name: device for device in numbered if device.site}
        for site in sites.values():
            if (device := known.get(site.name)) and not device.sites():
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
