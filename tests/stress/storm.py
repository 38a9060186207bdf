"""Stops, clicks, timeouts, resets and deaths at random moments, and what must hold after each.

A seed fixes the cells, the actions and the delays, but not where in the kernel each one lands. So
every check allows all outcomes that some timing could rightly give, and no others.
"""

import collections
import os
import random
import signal
import time

from tests.harness.waiting import PATIENCE
from tests.stress import vitals
from tests.stress.workloads import PRELUDE, WORKLOADS

_ACTIONS = {
    "Stop": 8,
    "double click on Stop": 1,
    "Cancel": 2,
    "Cancel all": 2,
    "timeout": 4,
    "Reset devices": 2,
}
#: The storm's kernel must be under this limit, which the handler of SIGUSR1 runs into.
MEMORY_LIMIT = 1200 * 10**6
# The signal that sets each off, and the error that the cell must end with.
_DEATHS = {
    "crash": (signal.SIGSEGV, "KernelCrashed"),
    "memory kill": (signal.SIGUSR1, "MemoryError"),
}
_STOPPED = {"Cancelled", "DeadlineExceeded", "StepCancelled"}
_BYSTANDER = """%%step --background --name bystander
began({marker!r})
while not os.path.exists({marker!r} + ".go"):
    time.sleep(0.01)
delivered = {marker!r}"""
_END_LEFTOVERS = """
leftovers = [s for s in nbcancel.get_session().steps if s.manager is not nbcancel.context()]
step = None  # there are none after a restart
for step in leftovers[-20:]:
    step.cancel(force=True)
    concurrent.futures.wait([step])
    step.was_read = True  # or a later %wait would raise its error
del leftovers, step
"""
# IPython's record of all that was printed, and what steps keep for the user, which may be `big`.
_DROP_WHAT_IS_KEPT = """
getattr(get_ipython().history_manager, "outputs", {}).clear()
for step in nbcancel.get_session().steps:
    if step.salvaged:
        step.salvaged._values.clear()
    step.withheld.clear()
"""
# IPython keeps each cell's text, output and traceback.
_MIB_AN_ACTION = 0.01
_MIB_A_ROLLBACK = 1.5
# Late imports, the allocator, and the session's list of steps as it fills.
_MIB_OF_NOISE = 22


class Storm:
    def __init__(self, kernel, seed, workloads=WORKLOADS):
        self.kernel = kernel
        self.tally = collections.Counter()
        self.cells = []
        self._random = random.Random(seed)
        self._workloads = workloads
        self._deck = []
        self._actions = 0
        self._doing = "starting"
        self._recent = []
        # For how many more actions. A click is handled beside the cells, and may reach a later one.
        self._clicks_may_linger = 0
        self._presses = 0
        kernel.run("%config NbCancel.grace = 0.3")
        kernel.run(PRELUDE)
        kernel.run("%steps")
        self._count, _, self._pid = kernel.value("audit()")

    def run(self, actions, *, moves=False):
        """With ``moves``, the kernel goes to a fresh interpreter now and then."""
        for _ in range(actions):
            self._actions += 1
            self._recent = []
            self._clicks_may_linger = max(0, self._clicks_may_linger - 1)
            try:
                if moves and self._random.random() < 0.1:
                    self._reset_deeply()
                else:
                    self.play(*self._draw())
            except AssertionError as error:
                cells = [(c.code, c.replies, c.text[-1500:], c.traceback) for c in self._recent]
                told = "\n".join(str(part) for cell in cells for part in cell)
                error.add_note(f"In action {self._actions}, {self._doing}:\n{told}")
                raise

    def warm_up(self):
        """Use everything that is set up once, and return the vitals after that."""
        self.kernel.run("%%step\nfresh = big + 1")
        # A cell that begins beside an open pipe, as during a transfer, makes the watcher of pipes.
        self.kernel.run("ends = os.pipe()")
        self.kernel.run("[*map(os.close, ends)]; del ends")
        self.kernel.run("%%timeout 1h\nawait asyncio.to_thread(subprocess.run, 'true')")
        stuck = self.kernel.start_stuck("sum(range(10**13))", stop_on_error=False)
        self._insist(self.kernel.stop, stuck, 0.7)  # the first rollback leaves placeholders
        self._pid = self._value("os.getpid()")
        self._come_to_rest()
        return vitals.measure(self.kernel)

    def check_vitals(self, before):
        """Return them once they are no higher than ``before``, but for what is known to stay."""
        self._come_to_rest()
        allowed = before._replace(
            threads=before.threads + 2,  # asyncio's pool, the clock
            resident_mib=before.resident_mib
            + _MIB_OF_NOISE
            + _MIB_AN_ACTION * self._actions
            + _MIB_A_ROLLBACK * self.tally["rollbacks"],
        )
        end = time.monotonic() + PATIENCE
        while grown := (now := vitals.measure(self.kernel)).beyond(allowed):
            assert time.monotonic() < end, (
                f"{grown} grew from {before} to {now}\n{vitals.describe(self.kernel)}"
            )
            self._pause(0.1)
        return now

    def check_replies(self):
        self.kernel.run("pass")
        assert [cell for cell in self.cells if len(cell.replies) != 1] == []
        assert self.kernel.strays.replies == []
        assert self.kernel.manager.is_alive()
        log = (self.kernel.folder / "kernel.log").read_text(errors="replace")
        assert "Traceback" not in log, log[log.index("Traceback") :][:3000]

    def play(self, workload, action):
        """One cell, one action on it, and the checks."""
        chance = self._random.random
        delay = 0.0005 * 600 ** chance()  # up to 0.3 s, and as often under 12 ms as over
        cold, watched, queued, from_marker = (chance() < p for p in (0.1, 0.2, 0.25, 0.4))
        from_marker |= workload.needs == "force" and chance() < 0.7  # or few would need one
        from_marker |= action in _DEATHS  # any earlier, there may be no snapshot yet
        self._doing = f"{action} after {delay:.4f} s on {workload.name!r}"
        marker = self.kernel.folder / f"began-{len(self.cells)}"
        if cold and workload.kind != "plain":  # so that the action lands in a worker's start
            self._run("nbcancel.get_session().find_device('cpu').reset();")
        is_safe = not (workload.before or workload.kind == "reset" or self._clicks_may_linger)
        bystander = self._start_bystander() if watched and is_safe else None
        self._presses, self._double_click = 0, 0.05 * chance()
        code, before = (
            text.replace("MARKER", repr(marker.name)) for text in (workload.code, workload.before)
        )
        if action == "timeout":
            code, before = _with_timeout(code, before, delay)
        if before:
            self._run(before)
        cell = self._start(code)
        behind = [self._start("pass") for _ in range(2 * queued)]
        if action != "timeout":
            if from_marker:
                self.kernel.wait_until(lambda: cell.ended or marker.exists(), "it to begin")
            self._pause(delay)
            self._act(action, workload, cell, marker)
        for each in (cell, *behind):
            each.wait()
        self._judge(workload, action, cell, behind)
        self._audit(workload, action, cell, bystander)
        self.tally.update([action, workload.kind, "actions"])

    def _draw(self):
        """Every workload has its turn before any has another."""
        self._deck = self._deck or self._random.sample(self._workloads, len(self._workloads))
        workload = self._deck.pop()
        actions = dict(_ACTIONS)
        if workload.holds_the_gil:  # the panel's other buttons wait then
            actions = {name: actions[name] for name in ("Stop", "timeout", "Cancel")}
        if workload.keeps_its_snapshot and not self._clicks_may_linger:  # which could end it first
            # A handler in Python fills the memory, and the cell's own timeouts would stop that too.
            can_fill = workload.needs == "cancel" and "nbcancel.timeout" not in workload.code
            actions |= {"crash": 4, "memory kill": 2 * can_fill}
        return workload, self._random.choices([*actions], [*actions.values()])[0]

    def _act(self, action, workload, cell, marker):
        if action in _DEATHS:
            os.kill(self._pid, _DEATHS[action][0])
        elif action == "Reset devices":
            self._until_certain(self._click_reset, marker.exists, cell)
            if not (workload.uses_worker or workload.needs == "nothing"):
                self._act("Stop", workload, cell, marker)
        elif action in ("Cancel", "Cancel all"):
            self._clicks_may_linger = 2
            labels = ["Force stop"] * (workload.needs == "force")
            if action == "Cancel":  # nothing says which row is the cell's, or that it has come
                labels.append("Cancel")
            else:
                self._until_certain(lambda: self.kernel.click(action), marker.exists, cell)
            self._insist(lambda: self._click_each(*labels), cell, 0.05)
        else:
            press = self._stop if action == "Stop" else self._stop_twice
            self._until_certain(press, lambda: cell.outputs("execute_input"), cell)
            if workload.needs == "force":
                self._insist(self._stop, cell, 0.7)

    def _until_certain(self, act, is_running, cell):
        """Act now. That may rightly do nothing if the cell has not begun, and only then."""
        certain = is_running()
        act()
        if not certain:
            self.kernel.wait_until(lambda: cell.replies or is_running(), "it to begin")
            if not cell.replies:
                act()

    def _insist(self, act, cell, pause):
        end = time.monotonic() + PATIENCE
        while not self._pause(pause, lambda: cell.replies):
            assert time.monotonic() < end, "it does not end"
            act()

    def _stop(self):
        self._presses += 1
        self.kernel.stop()

    def _stop_twice(self):
        self._stop()
        self._pause(self._double_click)
        self._stop()

    def _click_each(self, *labels, but=()):
        for label in labels:
            for button in set(self.kernel.buttons(label)).difference(but):
                self.kernel.send_comm(button, {"method": "custom", "content": {"event": "click"}})

    def _click_reset(self):
        """The panel takes no click until it has noticed that the last reset is over."""
        resets, end = self._resets(), time.monotonic() + PATIENCE
        answered = set(self.kernel.buttons("Confirm reset"))
        self._clicks_may_linger = 2

        def asks():
            return set(self.kernel.buttons("Confirm reset")) - answered

        while self._resets() == resets:
            assert time.monotonic() < end, "the reset does not end"
            self._click_each("Confirm reset" if asks() else "Reset devices", but=answered)
            answered |= asks()
            self._pause(2, lambda: self._resets() > resets or asks())

    def _resets(self):
        path = self.kernel.folder / "resets"
        return path.stat().st_size if path.exists() else 0

    def _reset_deeply(self):
        """A Stop may come at any time, and then either all has moved or nothing has."""
        delay = 3 * self._random.random()
        self._doing = f"Stop after {delay:.4f} s on a deep reset"
        cell = self._start("%reset_devices --deep --yes")
        if not self._pause(delay, lambda: cell.replies):
            self.kernel.stop()
        assert cell.wait().status == "ok" or cell.ename in _STOPPED
        count, _, self._pid = self._value("audit()")
        assert count == self._count
        self.tally.update(["deep reset", "actions"])

    def _start_bystander(self):
        marker = f"bystander-{len(self.cells)}"
        self._run(_BYSTANDER.format(marker=marker))
        self.kernel.wait_until((self.kernel.folder / marker).exists, "a background step to begin")
        return marker

    def _judge(self, workload, action, cell, behind):
        if cell.status == "ok":
            # %wait has nothing to do for a step that has been stopped already.
            ended_by_others = workload.before and (action == "timeout" or self._clicks_may_linger)
            assert workload.needs == "nothing" or ended_by_others, "it claims to have finished"
        else:
            errors = {_DEATHS[action][1]} if action in _DEATHS else _STOPPED
            assert cell.ename in errors, f"it ended with {cell.ename}"
            assert len(cell.outputs("error")) == 1, "it must show one error"
        for each in behind:
            spared = action == "timeout" and not self._clicks_may_linger
            assert each.status == "ok" or (each.ename == "Cancelled" and not spared)
        assert not any("the callback" in each.text for each in self._recent)
        self.tally["ended by itself"] += cell.status == "ok"

    def _audit(self, workload, action, cell, bystander):
        if bystander:
            (self.kernel.folder / f"{bystander}.go").touch()
            if action in ("Stop", "double click on Stop", "timeout", *_DEATHS):
                self._check_bystander(bystander)
        self._run(_END_LEFTOVERS)
        count, torn, pid = self._value("audit()")
        is_sure = cell.status == "ok" and not workload.before
        assert count - self._count in ({workload.adds} if is_sure else {0, workload.adds})
        assert count == self._count or cell.ename not in ("KernelCrashed", "MemoryError")
        if torn:  # only Force stop, or a third Stop, breaks a shield
            assert action == "Cancel" or self._presses > 2, "a shield was broken"
            self._run("saved['second'] = saved['first']")
        if pid != self._pid:
            # A timeout forces if another thread holds the GIL when the short grace runs out.
            may_force = workload.needs == "force" or action == "Cancel" or "timeout" in cell.code
            assert may_force or action in _DEATHS or self._presses > 1, "a cancel cost the process"
            self.tally["rollbacks"] += 1
        self.tally["workers killed"] += "by ending its cpu worker" in cell.text
        self._count, self._pid = count, pid

    def _check_bystander(self, marker):
        steps = "[s for s in nbcancel.get_session().steps if s.name == 'bystander']"
        self._run(f"concurrent.futures.wait({steps});")
        state, delivered = self._value(f"{steps}[-1].state, globals().get('delivered')")
        assert (state, delivered) == ("done", marker), "another background step was harmed"

    def _come_to_rest(self):
        self._run("%reset_devices cpu")
        self._run(_DROP_WHAT_IS_KEPT)

    def _start(self, code, **options):
        cell = self.kernel.start(code, stop_on_error=False, **options)
        self.cells.append(cell)
        self._recent.append(cell)
        return cell

    def _run(self, code, **options):
        for _ in range(5):
            cell = self._start(code, **options).wait()
            if not (cell.ename == "Cancelled" and self._clicks_may_linger):
                break
        assert cell.status == "ok", f"{code!r} failed"
        return cell

    def _value(self, expression):
        return vitals.value_of(self._run("pass", **vitals.asking(expression)))

    def _pause(self, seconds, condition=bool):
        """Take in messages for that long, or until ``condition()``, which it returns."""
        end = time.monotonic() + seconds
        if seconds < 0.01:  # finer than the harness polls
            time.sleep(seconds)
        self.kernel.wait_until(lambda: condition() or time.monotonic() >= end)
        return condition()


def _with_timeout(code, before, seconds):
    if before:
        return code, before.replace("%%step", f"%%step --timeout {seconds:.5f}")
    if code.startswith("%%step"):
        return code.replace("%%step", f"%%step --timeout {seconds:.5f}"), before
    return f"%%timeout {seconds:.5f}\n{code}", before
