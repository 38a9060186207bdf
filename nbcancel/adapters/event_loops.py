"""asyncio tasks. Each is only marked here; ``core.task_reaper`` finds and cancels them."""

from __future__ import annotations

import asyncio
import functools
import sys
from typing import Any

from ..core import attached
from ..core.family import current
from ..core.frames import transparent
from .ownership import LOOP, USER, Starters, exemption
from .registry import Adapter

_starters = Starters(plumbing=["asyncio", "anyio", "nest_asyncio", "nest_asyncio2"], loop=LOOP)


class AsyncioAdapter(Adapter):
    module = "asyncio"

    def install(self) -> None:
        create = asyncio.BaseEventLoop.create_task
        role_of = _starters.get

        @functools.wraps(create)
        @transparent
        def create_task(self: Any, coro: Any, **options: Any) -> Any:
            task = create(self, coro, **options) if options else create(self, coro)
            family = current()
            if family is None or exemption():
                return task
            try:
                is_users = role_of(coro.cr_code.co_filename) is USER
            except AttributeError:
                is_users = False
            if not is_users:
                family = _starters.choose(family, sys._getframe(1), coro, branches=False)
                if family is None:
                    return task
            if family.last_loop is not self:
                family.last_loop = self
                attached.loops.add(self)
            task._nbcancel_family = family  # type: ignore[attr-defined]
            return task

        self.patch(asyncio.BaseEventLoop, "create_task", create_task)
