"""Jupyter's wire format, as far as the supervisor reads and writes it."""

from __future__ import annotations

import collections
import hmac
import json
import os
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from .protocol import RawMessage, Setup

_DELIMITER = b"<IDS|MSG>"
_REMEMBERED_SIGNATURES = 4096


class Message:
    """A message's frames, whose parts are decoded when they are first used."""

    def __init__(self, frames: Sequence[Any], delimiter_at: int) -> None:
        self.frames, self._start = frames, delimiter_at
        self.signature, *self.signed_parts = frames[delimiter_at + 1 : delimiter_at + 6]
        self._decoded: dict[int, dict[str, Any]] = {}

    @staticmethod
    def of(frames: Sequence[Any]) -> Message | None:
        """None if the frames are no message."""
        for at, frame in enumerate(frames[:-5]):
            if len(frame) == len(_DELIMITER) and bytes(frame) == _DELIMITER:
                return Message(frames, at)
        return None

    @staticmethod
    def blank() -> Message:
        return Message([_DELIMITER, b"", *[b"{}"] * 4], 0)

    @property
    def senders(self) -> list[bytes]:
        return [bytes(frame) for frame in self.frames[: self._start]]

    @property
    def kind(self) -> str:
        return str(self.header.get("msg_type"))

    @property
    def id(self) -> str:
        return str(self.header.get("msg_id"))

    @property
    def header(self) -> dict[str, Any]:
        return self._part(0)

    @property
    def parent(self) -> dict[str, Any]:
        return self._part(1)

    @property
    def metadata(self) -> dict[str, Any]:
        return self._part(2)

    @property
    def content(self) -> dict[str, Any]:
        return self._part(3)

    @property
    def content_size(self) -> int:
        return len(self.signed_parts[3])

    def _part(self, index: int) -> dict[str, Any]:
        if index not in self._decoded:
            self._decoded[index] = _decode(self.signed_parts[index])
        return self._decoded[index]


class Signer:
    """Checks and makes signatures with the kernel's key."""

    def __init__(self, setup: Setup) -> None:
        self._key, self._header = setup.key, setup.header
        digest = setup.signature_scheme.removeprefix("hmac-")
        self._unused_signature = hmac.new(setup.key, digestmod=digest)
        self._seen: collections.OrderedDict[bytes, None] = collections.OrderedDict()

    def verified(self, frames: Sequence[Any]) -> Message | None:
        """The message, if it is well formed, correctly signed, and no repeat of a recent one."""
        if not (message := Message.of(frames)) or not self._key:  # with no key, signing is off
            return message
        signature = self._sign(message.signed_parts)
        if not hmac.compare_digest(signature, bytes(message.signature)) or signature in self._seen:
            return None
        self._seen[signature] = None
        if len(self._seen) > _REMEMBERED_SIGNATURES:
            self._seen.popitem(last=False)
        return message

    def make(
        self, kind: str, content: object, parent: dict[str, Any], metadata: object = None
    ) -> RawMessage:
        """A message as the kernel would have sent it, without the frames that address it."""
        own = {"msg_id": os.urandom(16).hex(), "date": datetime.now(UTC).isoformat()}
        header = {**self._header, **own, "msg_type": kind}
        parts = [json.dumps(part).encode() for part in (header, parent, metadata or {}, content)]
        return [_DELIMITER, self._sign(parts) if self._key else b"", *parts]

    def _sign(self, parts: Sequence[Any]) -> bytes:
        signature = self._unused_signature.copy()
        for part in parts:
            signature.update(part)
        return signature.hexdigest().encode()


def _decode(frame: Any) -> dict[str, Any]:
    """A part that cannot be read is empty. The kernel or the front end will report it."""
    try:
        value = json.loads(str(frame, errors="replace"))
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}
