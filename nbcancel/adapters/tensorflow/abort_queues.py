"""What makes one ``Session.run`` fail on demand.

TensorFlow can cancel a run only by closing its session, or when one of its ops fails. So each run
also waits on a private queue, a *tripwire*. The end of the real work puts an item there. Tripping
closes the queue, which fails the wait and with it the run, and then deletes it; the next use makes
it anew.

Invariant: these ops exist only in the native session. They are never part of the user's
``tf.Graph``, so nothing that lists, saves or exports it can see them, and op seeds do not shift.
"""

from __future__ import annotations

import uuid
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from . import private_api

v1 = tf.compat.v1

_INT32 = tf.int32.as_datatype_enum
_INTS = v1.AttrValue(list=v1.AttrValue.ListValue(type=[_INT32]))

#: The names of the ops that a run asks for.
Signature = tuple[str, ...]


class Tripwire:
    """Serves one run at a time. It does not hold its session, which would then never be freed."""

    def __init__(self, names: private_api.Sessions, session: Any) -> None:
        self._tf = names
        self._prefix = f"nbcancel/{uuid.uuid4().hex}/"
        self._stand_ins = tf.Graph()
        self._targets: dict[Signature, list[Any]] = {}
        zero = v1.AttrValue(tensor=tf.make_tensor_proto(0))
        self._extend(
            session,
            self._node("queue", "FIFOQueueV2", component_types=_INTS),
            self._node("item", "Const", dtype=v1.AttrValue(type=_INT32), value=zero),
            self._node("wait", "QueueDequeueV2", "queue", component_types=_INTS),
            self._node("close", "QueueCloseV2", "queue"),
            self._node("trip", "DestroyResourceOp", "queue", after=[self._prefix + "close"]),
        )
        self._wait, self._trip = self._handle("wait"), self._handle("trip")
        # The first time plans the run, which is slow in a big graph and so must not wait for a
        # cancel. The second proves that the queue comes back.
        self.trip(session)
        self.trip(session)

    def serves(self, ops: Signature) -> bool:
        return ops in self._targets

    def targets(self, session: Any, ops: Signature) -> list[Any]:
        """What a run of ``ops`` must also ask for."""
        if ops not in self._targets:
            done, release = f"done{len(self._targets)}", f"release{len(self._targets)}"
            after = [self._prefix + done]
            self._extend(
                session,
                self._node(done, "ControlTrigger", after=ops),  # NoOp would skip dead branches
                self._node(
                    release, "QueueEnqueueV2", "queue", "item", after=after, Tcomponents=_INTS
                ),
            )
            self._targets[ops] = [self._wait, self._handle(release)]
        return self._targets[ops]

    def trip(self, session: Any) -> None:
        # On this thread, as the run that is being cancelled may occupy all of the session's.
        self._tf.plain_run(session, self._tf.on_this_thread, {}, [], [self._trip], None)

    def _node(
        self, name: str, op: str, *inputs: str, after: Iterable[str] = (), **attrs: Any
    ) -> Any:
        sources = [*(self._prefix + source for source in inputs), *(f"^{x}" for x in after)]
        return v1.NodeDef(
            name=self._prefix + name, op=op, input=sources, attr=attrs, device="/device:CPU:0"
        )

    def _extend(self, session: Any, *nodes: Any) -> None:
        graph_def = v1.GraphDef(node=nodes, versions=session.graph.graph_def_versions)
        self._tf.extend(session, graph_def.SerializeToString())

    def _handle(self, name: str) -> Any:
        """A run takes handles of ops, but uses only their names."""
        stand_in = self._stand_ins.create_op("NoOp", [], [], name=self._prefix + name)
        return self._tf.handle_of(stand_in)
