"""PySpark: cancels the jobs that a cancelled step started, and shows their progress.

py4j gives each Python thread a thread in the JVM, and a job inherits that thread's *local
properties*. One of these, the *mark*, says which step's work the thread is doing. Job groups and
tags would do that too, but they are the user's to set, read and clear.

An interrupt inside py4j logs a traceback and drops the JVM's thread, with the user's job group. So
a step's call is not interrupted: its jobs are cancelled, which makes it return. A call that does
not return is *left*. It is not interrupted in the JVM either, where it may be committing a write.
The Python thread then gets a new thread there, with the settings of the old one.
"""

from __future__ import annotations

import contextlib
import functools
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
import uuid
import weakref
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import pyspark
from py4j.clientserver import ClientServerConnection, JavaClient
from py4j.protocol import Py4JError, Py4JNetworkError
from pyspark import SparkContext
from pyspark.sql.streaming import DataStreamWriter

from nbcancel._util import debug
from nbcancel.adapters.adapter import Adapter
from nbcancel.cancel import Cancelled, Round, Stoppable, checkpoint, shield
from nbcancel.steps import Step

_MARK = "nbcancel.work"
_LEAVE_SECONDS = 0.5
_PYTHON_TASK_SECONDS = 0.25
_PROGRESS_SECONDS = 0.4
# A thread of the JVM that is still planning a query starts its job after the cancel.
_LINGER_SECONDS = 10.0
# The Java methods that change a thread's settings.
_SETTERS = frozenset({
    "addJobTag", "addJobTags", "addTag", "clearActiveSession", "clearJobGroup", "clearJobTags",
    "clearTags", "removeJobTag", "removeJobTags", "removeTag", "setActiveSession",
    "setInterruptOnCancel", "setJobDescription", "setJobGroup", "setLocalProperties",
    "setLocalProperty",
})  # fmt: skip
# Those that only wait for a streaming query.
_WAITS = frozenset({"awaitAnyTermination", "awaitTermination", "processAllAvailable"})
# The one that reports on a job whose rows come over a socket of their own, as Arrow's do.
_JOIN = "getResult"
# The private members of the thread that watches a task's Python worker.
_OF_A_MONITOR = ("context", "taskKillTimeout", "monitorWorker")


class SparkAdapter(Adapter):
    """Hooks py4j's calls, as all of PySpark's actions come down to those."""

    stops_server = True

    def install(self) -> None:
        for name in ("_active_spark_context", "_jvm"):
            getattr(SparkContext, name)
        self._hook_calls()
        self._hook_context()
        for name in ("start", "toTable"):
            self._hook_streaming(name)

    def _hook_calls(self) -> None:
        send, exchange = JavaClient.send_command, ClientServerConnection.send_command

        @self.wrap(JavaClient, "send_command")
        def send_command(client: Any, command: str, *args: Any, **kwargs: Any) -> Any:
            context = _java_context()
            caller = _here.caller
            if caller.is_busy or not context or _client_of(context) is not client:
                return send(client, command, *args, **kwargs)
            method = command.split("\n", 3)[2] if command[0] == "c" else "py4j"
            if jobs := self.work(_Jobs):
                return caller.call(context, jobs, method, send, (client, command, *args), kwargs)
            caller.prepare(context, None, method)
            return send(client, command, *args, **kwargs)

        @self.wrap(ClientServerConnection, "send_command")
        def send_on(connection: Any, command: str) -> Any:
            try:
                return exchange(connection, command)
            except Py4JNetworkError:
                if _here.caller.is_left:
                    raise _Left from None  # py4j would log it, and make the call again
                raise

    def _hook_context(self) -> None:
        module = sys.modules[SparkContext.__module__]
        launch, start, stop = module.launch_gateway, SparkContext._do_init, SparkContext.stop

        @self.wrap(module, "launch_gateway")
        def launch_gateway(*args: Any, **kwargs: Any) -> Any:
            try:
                with self.unowned():
                    return launch(*args, **kwargs)
            except Cancelled as error:
                _kill_processes_in(error, launch.__code__)  # nothing could reach that JVM
                raise

        # The JVM allows one context, so one that is half started or stopped blocks the next.
        @self.wrap(SparkContext, "_do_init")
        def do_init(*args: Any, **kwargs: Any) -> None:
            with shield(), self.unowned(), _keeping_sigint_handler():
                start(*args, **kwargs)

        @self.wrap(SparkContext, "stop")
        def stop_context(context: Any) -> None:
            with shield(), self.unowned():
                stop(context)

    def _hook_streaming(self, name: str) -> None:
        start = getattr(DataStreamWriter, name)

        @self.wrap(DataStreamWriter, name)
        def start_query(*args: Any, **kwargs: Any) -> Any:
            jobs = self.work(_Jobs)
            # Without the mark, as a query whose job is cancelled counts as having failed.
            with shield(), self.unowned():
                query = start(*args, **kwargs)
                if jobs:
                    jobs.queries.append(query)
                    jobs.is_gone = False
            return query


def _kill_processes_in(error: BaseException, code: CodeType) -> None:
    """Kill those that the interrupted call of ``code`` has in its variables."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        for value in frame.f_locals.values() if frame.f_code is code else ():
            if isinstance(value, subprocess.Popen):
                value.kill()
                value.wait()


@contextlib.contextmanager
def _keeping_sigint_handler() -> Iterator[None]:
    """A new context installs a handler that cancels everybody's jobs. A script may have that."""
    handler = signal.getsignal(signal.SIGINT)
    yield
    is_replaced = signal.getsignal(signal.SIGINT) is not handler
    is_sparks = getattr(handler, "__module__", None) == SparkContext.__module__
    if is_replaced and handler not in (None, signal.default_int_handler) and not is_sparks:
        signal.signal(signal.SIGINT, handler)


def _java_context() -> Any:
    """The ``JavaSparkContext``, or None if there is none just now."""
    return getattr(SparkContext._active_spark_context, "_jsc", None)


def _client_of(context: Any) -> Any:
    return context._gateway_client


def _java_class(name: str) -> Any:
    return getattr(SparkContext._jvm, name)


def _marked_jobs(context: Any, marks: set[str]) -> list[int]:
    """The ids of the running jobs with one of these marks. Only the scheduler has that record."""
    found, jobs = [], context.sc().dagScheduler().activeJobs().toList().iterator()
    while jobs.hasNext():
        job = jobs.next()
        if (properties := job.properties()) is not None and properties.getProperty(_MARK) in marks:
            found.append(job.jobId())
    return found


def _stages_of(context: Any, job_ids: list[int]) -> list[Any]:
    """Those of these jobs' stages that have been started."""
    tracker = context.statusTracker()
    jobs = filter(None, map(tracker.getJobInfo, job_ids))
    stages = map(tracker.getStageInfo, {stage for job in jobs for stage in job.stageIds()})
    return [stage for stage in stages if stage and stage.submissionTime() > 0]


def _end_python_workers(marks: set[str]) -> None:
    """End those of cancelled tasks in this JVM, as their monitor threads would in 2 to 4 s."""
    for thread in _java_class("java.lang.Thread").getAllStackTraces().keySet().toArray():
        if not thread.getName().startswith("Worker Monitor for"):
            continue
        kind = thread.getClass()  # a field has a getter of the same name, and comes last
        private = {m.getName(): m for m in (*kind.getDeclaredMethods(), *kind.getDeclaredFields())}
        if not private.keys() >= set(_OF_A_MONITOR):
            return
        context, kill_timeout, monitor = found = [private[name] for name in _OF_A_MONITOR]
        for member in found:
            member.setAccessible(True)
        task = context.get(thread)
        if task.getLocalProperty(_MARK) in marks and task.isInterrupted():
            kill_timeout.setLong(thread, 0)
            monitor.invoke(thread, None)


class _Left(Exception):
    """Ends a call that has been left to the JVM."""


class _Settings:
    """A copy of what the calling thread has set in the JVM: properties, session and its tags."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._properties = context.sc().getLocalProperties().clone()
        active = _java_class("org.apache.spark.sql.SparkSession").getActiveSession()
        self._session: Any = active.isDefined() and active.get()
        has_tags = self._session and int(pyspark.__version__.partition(".")[0]) >= 4
        self._tags = self._session.getTags().mkString(",") if has_tags else ""

    def restore(self, context: Any) -> None:
        if context is self._context:
            context.sc().setLocalProperties(self._properties)
            if self._session:
                _java_class("org.apache.spark.sql.SparkSession").setActiveSession(self._session)
            for tag in filter(None, self._tags.split(",")):
                self._session.addTag(tag)


class _Caller:
    """One Python thread's dealings with its thread in the JVM."""

    def __init__(self) -> None:
        #: Whether the thread is in here already, so that py4j's calls are to pass straight through.
        self.is_busy = self.is_left = False
        #: The Java method that it is calling for a step, and the mark that it has.
        self.method: str | None = None
        self.mark: str | None = None
        self._lock = threading.Lock()
        self._context: Any = None
        self._connection: Any = None
        self._java_thread: Any = None
        self._settings: _Settings | None = None
        self._are_settings_stale = True
        _callers.add(weakref.ref(self, _callers.discard))

    def prepare(self, context: Any, mark: str | None, method: str) -> None:
        """Give the JVM's thread this mark, and keep what would be needed to replace that thread."""
        if method in _SETTERS and not self.is_left:
            self._are_settings_stale = True
            return
        is_same = context is self._context and not self.is_left
        is_ready = is_same and mark == self.mark and not (mark and self._are_settings_stale)
        if is_ready or not (mark or self.mark or self.is_left):
            return
        self.is_busy, self.is_left = True, False
        try:
            self._update(context, mark)
        except Py4JError:  # the call itself will say what is wrong with the JVM
            debug("could not mark a thread of Spark's")
        finally:
            self.is_busy = False
        self._are_settings_stale |= method in _SETTERS

    def _update(self, context: Any, mark: str | None) -> None:
        context.setLocalProperty(_MARK, mark)
        self._are_settings_stale |= context is not self._context
        self._context, self.mark = context, mark
        if (connection := _client_of(context).get_thread_connection()) is not self._connection:
            self._connection = connection
            self._java_thread = _java_class("java.lang.Thread").currentThread()
            if self._settings:
                self._settings.restore(context)
                context.setLocalProperty(_MARK, mark)
        if self._are_settings_stale:
            self._settings, self._are_settings_stale = _Settings(context), False

    def call(
        self, context: Any, jobs: _Jobs, method: str, send: Any, args: Any, kwargs: Any
    ) -> Any:
        """Make a call for a step. No cancel is raised in here until the call is over."""
        self.prepare(context, jobs.mark, method)
        answer = None
        try:
            self.method, self.is_busy = method, True
            if jobs.is_cancelled:
                _raise_cancel()
            answer = send(*args, **kwargs)
        except _Left:
            pass
        except KeyboardInterrupt as error:  # from a handler of the user's, and py4j has hung up
            self.is_left = not isinstance(error, Cancelled)
            raise
        finally:
            with self._lock:
                self.method, self.is_busy = None, False
        if self.is_left:
            self._connection.close()
        if jobs.is_cancelled or self.is_left:
            _raise_cancel()
        if answer is None:
            raise Cancelled("the work that made this call to Spark was cancelled")
        if method == _JOIN and answer[0] == "x" and isinstance(sys.exception(), Cancelled):
            raise  # PySpark asks in a `finally`, where the job's error would replace the cancel
        return answer

    def leave_call(self, marks: set[str]) -> tuple[str, Any] | None:
        """Hang up, if it is in a call with one of these marks. Gives the method and its thread."""
        with self._lock:
            if not self.method or self.mark not in marks or self.is_left:
                return None
            self.is_left = True
            with contextlib.suppress(OSError):
                self._connection.socket.shutdown(socket.SHUT_RDWR)
            debug("left a call of %s to Spark", self.method)
            return self.method, self._java_thread


def _raise_cancel() -> None:
    if error := Adapter.owed_cancel():
        raise error
    if (owner := Adapter.owner()) and owner.is_cancelled:
        checkpoint()


class _Here(threading.local):
    def __init__(self) -> None:
        self.caller = _Caller()


# Unlike a WeakSet, this can be copied while other threads add to it.
_callers: set[weakref.ref[_Caller]] = set()
_here = _Here()
#: For each step whose progress is being shown, the marks of its work.
_marks_of: weakref.WeakKeyDictionary[Step, set[str]] = weakref.WeakKeyDictionary()


def _calling() -> list[_Caller]:
    """The threads that are in a call for some step."""
    return [caller for ref in _callers.copy() if (caller := ref()) and caller.method]


def _show_progress(step: Step, marks: set[str]) -> None:
    """Count the tasks of the step's running jobs, unless it has a progress of its own."""
    shown = None
    while True:
        time.sleep(_PROGRESS_SECONDS)
        if step.done():
            return
        progress = None
        if context := _java_context():
            with contextlib.suppress(Py4JError):  # it is being stopped
                if stages := _stages_of(context, _marked_jobs(context, marks)):
                    done = sum(stage.numCompletedTasks() for stage in stages)
                    progress = done, sum(stage.numTasks() for stage in stages)
        if step.progress is shown:
            step.progress = shown = progress


class _Jobs(Stoppable):
    """What a step has Spark doing. Only helper threads ask the JVM, which may be slow to answer."""

    def __init__(self) -> None:
        self.mark = uuid.uuid4().hex
        self.queries: list[Any] = []
        self.is_cancelled = False
        #: Those that it has absorbed, which a thread may still be making a call for.
        self._parts: weakref.WeakSet[_Jobs] = weakref.WeakSet()
        self._marks = {self.mark}
        self._began = 0.0
        self._left: list[tuple[str, Any]] = []
        self._stopping: list[str] = []
        self._running = ["the cancel, which it has not answered"]
        self._error: Py4JError | None = None
        if step := Adapter.step():
            if (marks := _marks_of.get(step)) is None:
                marks = _marks_of[step] = set()
                Adapter.spawn("spark-progress", functools.partial(_show_progress, step, marks))
            marks.add(self.mark)

    def absorb(self, other: Stoppable) -> bool:
        assert isinstance(other, _Jobs)
        self._parts |= {other, *other._parts}
        self._marks |= other._marks
        self.queries += other.queries
        self.is_gone = False
        return True

    def stop(self, now: Round) -> bool:
        for part in (self, *self._parts):
            part.is_cancelled = True
        if not self._began:
            self._began = time.monotonic()
            Adapter.spawn("spark-cancel", self._cancel_jobs)
        while self.queries:
            Adapter.spawn("spark-query", self._stopper_of(self.queries.pop(), now))
        waited = time.monotonic() - self._began
        callers = [caller for caller in _calling() if caller.mark in self._marks]
        for caller in callers:
            if now.overdue or waited > _LEAVE_SECONDS or caller.method in _WAITS:
                self._left += filter(None, [caller.leave_call(self._marks)])
        if error := self._error:
            self._error = None
            raise error
        running = [*self._running, *self._stopping]
        if running and now.overdue and waited > _LEAVE_SECONDS:
            now.note(
                f"Spark is still busy with {now.some(sorted(set(running)))}. A cancelled task "
                "ends after its current batch of rows, and other work in the JVM runs to its end."
            )
            return True
        return not (running or callers)

    def _stopper_of(self, query: Any, now: Round) -> Callable[[], None]:
        def stop_query() -> None:
            try:
                with contextlib.suppress(Py4JError):  # its session has been stopped
                    if query.isActive:
                        now.note(f"stopping Spark's streaming query {query.name or query.id}.")
                        query.stop()
            finally:
                self._stopping.pop()

        self._stopping.append("a streaming query")
        return stop_query

    def _cancel_jobs(self) -> None:
        context, cancelled = _java_context(), list[int]()
        busy_at = time.monotonic()
        try:
            while context and context is _java_context():
                self._running = self._cancel_once(context, cancelled)
                if self._running or any(caller.method == _JOIN for caller in _calling()):
                    busy_at = time.monotonic()
                if time.monotonic() > busy_at + _LINGER_SECONDS:
                    break
                time.sleep(min(0.5, 0.02 + (time.monotonic() - self._began) / 10))
        except Py4JError as error:
            self._error = error if context is _java_context() else None
        finally:
            self._running = []

    def _cancel_once(self, context: Any, cancelled: list[int]) -> list[str]:
        """Cancel the jobs that there are, and say what has yet to end."""
        # The calls first: one that ends afterwards may have started a job.
        calls = [caller.method for caller in _calling() if caller.mark in self._marks]
        calls += [name for name, thread in self._left[:] if thread.isAlive()]
        for job_id in _marked_jobs(context, self._marks):
            debug("cancelling Spark's job %d", job_id)
            context.sc().cancelJob(job_id)
            cancelled.append(job_id)
        tracker = context.statusTracker()

        def is_running(job_id: int) -> bool:
            job = tracker.getJobInfo(job_id)
            if job and job.status().name() == "RUNNING":
                return True
            return any(stage.numActiveTasks() for stage in _stages_of(context, [job_id]))

        cancelled[:] = filter(is_running, sorted(set(cancelled)))
        is_due = cancelled and time.monotonic() > self._began + _PYTHON_TASK_SECONDS
        if is_due and not context.getConf().contains("spark.python.task.killTimeout"):
            _end_python_workers(self._marks)
        jobs = [f"job {job_id}" for job_id in cancelled]
        return [*jobs, *(f"a call of {name}()" for name in calls if name and name not in _WAITS)]
