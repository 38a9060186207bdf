"""One cell in a worker: take the variables in, run it, and pack what changed."""

from __future__ import annotations

import builtins
import contextlib
import functools
import getpass
import linecache
from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import ExecutionResult

from nbcancel import variables
from nbcancel._util import Patches
from nbcancel.cancel import BlockScope, CancellationManager, checkpoint, context, frames
from nbcancel.devices.worker.job_loop import caller, with_cuda_advice
from nbcancel.variables import randomness
from nbcancel.variables.handles.residents import sizes_in

from .messages import CellReply, CellRequest, Prompt, VariableQuestion
from .shell import WorkerShell

_LARGE_BYTES = 8 << 20
_NO_ROOM = "there is no memory left for it"


@functools.cache
def _shell() -> WorkerShell:
    return WorkerShell.around(variables.worker_module())


def run(request: CellRequest) -> CellReply:
    shell = _shell()
    shell.last_cell = None
    randomness.independence.lose()
    incoming = variables.WorkerSide(
        request.variables, request.source, lambda question: caller.ask(VariableQuestion(question))
    )
    # A scope of its own, so that its threads have stopped before the variables are packed.
    scope = BlockScope(context.owner() or CancellationManager())
    scope.open()
    try:
        value, error = _execute(shell, request)
    finally:
        scope.close()
    if scope.manager.is_cancelled:
        scope.settle()
    packed_error = error and variables.pack_error(frames.without_our_frames(_explained(error)))
    if not request.wants_variables:
        incoming.keep_state()
        return CellReply(None, packed_error)
    reply = incoming.reply(value)
    shell.last_cell = request.variables.token, reply.bound, packed_error
    return CellReply(reply, packed_error)


def reply_without_large_values() -> CellReply | None:
    """Reply again, leaving large values resident so that no work is lost. None if it has none."""
    if (last := _shell().last_cell) is None:
        return None
    token, names, error = last
    namespace = _shell().user_ns
    large = [name for name in names if _is_large(namespace.get(name))]
    if not large:
        return None
    reply = variables.WorkerSide.reply_again(token, [(name, _NO_ROOM) for name in large])
    return CellReply(reply, error, tuple(large))


def _is_large(value: object) -> bool:
    return sum(sizes_in(value).values()) > _LARGE_BYTES


def _execute(shell: WorkerShell, request: CellRequest) -> tuple[object, BaseException | None]:
    source, filename = request.source, request.filename
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    result = ExecutionResult(None)
    shell.cell_awaits = shell.should_run_async(source, transformed_cell=source)
    with Patches() as prompts, shell.builtin_trap, shell.display_trap:
        prompts.replace(builtins, "input", _input)
        prompts.replace(getpass, "getpass", _getpass)
        shell.follow_matplotlib()
        _trigger(shell, "pre_execute")
        tree: Any = shell.compile.ast_parse(source, filename)
        mode = request.interactivity
        running = shell.run_ast_nodes(tree.body, filename, mode, shell.compile, result)
        with contextlib.suppress(StopIteration):
            running.send(None)  # it never suspends: the shell has its own loop for `await`
        shell.follow_matplotlib()
        _trigger(shell, "post_execute")
    outcome = shell.last_value, shell.error or result.error_before_exec
    shell.last_value = shell.error = None
    return outcome


def _trigger(shell: WorkerShell, event: str) -> None:
    for hook in list(shell.events.callbacks[event]):
        try:
            frames.call_interruptibly(hook)
        except BaseException as error:
            shell.error = shell.error or error


def _explained(error: BaseException) -> BaseException:
    if isinstance(error, UsageError) and "not found" in str(error):
        return UsageError(f"{error} Under %%step, load its extension in the same cell.")
    return with_cuda_advice(error)


@frames.transparent
def _input(prompt: object = "", /) -> Any:
    return _answer(caller.ask(Prompt(str(prompt), secret=False)))


@frames.transparent
def _getpass(prompt: str = "Password: ", stream: object = None) -> Any:
    return _answer(caller.ask(Prompt(prompt, secret=True)))


def _answer(answer: object) -> object:
    if isinstance(answer, BaseException):
        checkpoint()
        raise answer
    return answer
