"""Jupyter's wire format, as far as the supervisor reads and writes it."""

from __future__ import annotations

import collections
import functools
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
    """A message's frames, whose parts are decoded when they are first used.

    Raises ``ValueError`` if the frames are no message.
    """

    def __init__(self, frames: Sequence[Any]) -> None:
        self.frames = frames
        short = [bytes(frame) if len(frame) == len(_DELIMITER) else None for frame in frames]
        self._start = short.index(_DELIMITER)
        self.signature, *self.signed_parts = frames[self._start + 1 : self._start + 6]
        if len(self.signed_parts) < 4:
            raise ValueError("too few frames")
        self.header = _decode(self.signed_parts[0])
        self.kind, self.id = str(self.header.get("msg_type")), str(self.header.get("msg_id"))

    @staticmethod
    def blank() -> Message:
        return Message([_DELIMITER, b"", *[b"{}"] * 4])

    @property
    def senders(self) -> list[bytes]:
        return [bytes(frame) for frame in self.frames[: self._start]]

    @functools.cached_property
    def parent(self) -> dict[str, Any]:
        return _decode(self.signed_parts[1])

    @functools.cached_property
    def content(self) -> dict[str, Any]:
        return _decode(self.signed_parts[3])

    @property
    def content_size(self) -> int:
        return len(self.signed_parts[3])


class Signer:
    """Checks and makes signatures with the kernel's key."""

    def __init__(self, setup: Setup) -> None:
        self._key, self._header = setup.key, setup.header
        self._digest = setup.signature_scheme.removeprefix("hmac-")
        self._seen: collections.OrderedDict[bytes, None] = collections.OrderedDict()

    def verified(self, frames: Sequence[Any]) -> Message | None:
        """The message, if it is well formed, correctly signed, and no repeat of a recent one."""
        try:
            message = Message(frames)
        except ValueError:
            return None
        if not self._key:  # signing is off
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
        signature = hmac.new(self._key, digestmod=self._digest)
        for part in parts:
            signature.update(part)
        return signature.hexdigest().encode()


def _decode(frame: Any) -> dict[str, Any]:
    """A part that cannot be read is empty. The kernel or the front end will report it."""
    try:
        value = json.loads(bytes(frame).decode(errors="replace"))
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}
