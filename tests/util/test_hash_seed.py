"""Workers and restarts have the kernel's hash seed, and nothing else about their start changes."""

import errno
import os
import platform
import signal
import subprocess
import sys

import psutil
import pytest

from nbcancel._util import hash_seed
from tests.harness.stuck import FREES_THE_GIL, force, roll_back
from tests.harness.waiting import PATIENCE, wait_until

ORDER = "list({f'label {n}' for n in range(30)})"
PRINT_ORDER = [sys.executable, "-c", f"print({ORDER})"]
CHILDS_ORDER = f"__import__('subprocess').check_output({PRINT_ORDER}, text=True)"
DEEP_RESET = "%reset_devices --deep --yes"
RANDOM = {"PYTHONHASHSEED": ""}

# Executes its arguments under a seccomp filter that gives one answer to ptrace.
_FILTERED = """
import ctypes, os, struct, sys
program = [(0x20, 0, 0, 0), (0x15, 0, 1, {ptrace}), (6, 0, 0, {answer}), (6, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
prctl = ctypes.CDLL(None).prctl
assert prctl(38, 1, 0, 0, 0) == 0  # PR_SET_NO_NEW_PRIVS
assert prctl(22, 2, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0) == 0
os.execv(sys.argv[1], sys.argv[1:])
"""
REFUSE, KILL = 0x50000 | errno.EPERM, 0x80000000


def without_ptrace(answer):
    ptrace = {"x86_64": 101, "aarch64": 117}[platform.machine()]
    return [sys.executable, "-c", _FILTERED.format(ptrace=ptrace, answer=answer)]


def in_worker(kernel, expression):
    kernel.run(f"%%step\nanswer = {expression}")
    return kernel.value("answer")


class TestInAKernel:
    @pytest.fixture
    def kernel(self, start_kernel):
        return start_kernel(env=RANDOM)

    def test_a_worker_has_its_order(self, kernel):
        assert in_worker(kernel, ORDER) == kernel.value(ORDER)

    def test_a_deep_reset_keeps_the_order_for_it_and_its_workers(self, kernel):
        order = kernel.value(ORDER)
        kernel.run(DEEP_RESET)
        assert kernel.value(ORDER) == in_worker(kernel, ORDER) == order

    def test_so_does_one_after_a_rollback(self, kernel):
        order = kernel.value(ORDER)
        roll_back(kernel)
        kernel.run(DEEP_RESET)
        assert kernel.value(ORDER) == order

    def test_a_force_that_restarts_keeps_the_order(self, kernel):
        order = kernel.value(ORDER)
        kernel.run("%config NbCancel.snapshot = 'off'")
        assert "Python was restarted" in force(kernel, stuck=FREES_THE_GIL).stdout
        assert kernel.value(ORDER) == order

    def test_the_users_programs_draw_their_own_seeds(self, kernel):
        orders = [f"{kernel.value(ORDER)}\n", in_worker(kernel, CHILDS_ORDER)]
        kernel.run(DEEP_RESET)
        assert len({*orders, kernel.value(CHILDS_ORDER), kernel.value(CHILDS_ORDER)}) == 4

    @pytest.mark.parametrize("at_start", ["", "0", "7"])
    def test_setting_the_variable_later_seeds_only_the_users_programs(self, start_kernel, at_start):
        kernel = start_kernel(env={"PYTHONHASHSEED": at_start})
        seeded = subprocess.check_output(PRINT_ORDER, env={**os.environ, "PYTHONHASHSEED": "42"})
        expected, both = (kernel.value(ORDER), seeded.decode()), f"{ORDER}, {CHILDS_ORDER}"
        kernel.run("import os; os.environ['PYTHONHASHSEED'] = '42'")
        assert in_worker(kernel, both) == expected
        kernel.run(DEEP_RESET)
        assert kernel.value(both) == expected

    def test_setting_it_back_between_two_restarts_keeps_the_order(self, start_kernel):
        kernel = start_kernel(env={"PYTHONHASHSEED": "7"})
        order = kernel.value(ORDER)
        for seed in ("42", "7"):
            kernel.run(f"import os; os.environ['PYTHONHASHSEED'] = {seed!r}")
            kernel.run(DEEP_RESET)
        assert kernel.value(ORDER) == order

    @pytest.mark.parametrize("answer", [REFUSE, KILL], ids=["refused", "fatal"])
    def test_without_ptrace_both_start_with_seeds_of_their_own(self, start_kernel, answer):
        kernel = start_kernel(env=RANDOM, launcher=without_ptrace(answer))
        kernel.run(f"order = {ORDER}")
        assert in_worker(kernel, f"{ORDER} != order")
        kernel.run(DEEP_RESET)
        assert kernel.value(f"{ORDER} != order")

    @pytest.mark.parametrize("seed", ["0", "4294967295"])
    def test_a_fixed_seed_needs_no_launcher(self, start_kernel, seed):
        kernel = start_kernel(env={"PYTHONHASHSEED": seed})
        kernel.run("import os; from nbcancel._util import hash_seed")
        assert kernel.value("hash_seed.wrap(['python'], os.environ)[0]") == ["python"]


def start(code, environment=RANDOM, wrap=hash_seed.wrap, **options):
    command, environment = wrap([sys.executable, "-c", code], environment)
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True, **options)


def output(process):
    printed = process.communicate(timeout=PATIENCE)[0]
    assert process.returncode == 0
    return printed


_INHERITANCE = """
import os, sys
print(sys.orig_argv, open("/proc/self/environ").read(), os.listdir("/proc/self/fd"))
print([line for line in open("/proc/self/status") if line.startswith(("SigB", "SigI", "Tracer"))])
try:
    print(os.waitpid(-1, os.WNOHANG))
except ChildProcessError:
    print("no child")
"""


@pytest.mark.parametrize("on_child", [signal.SIG_DFL, signal.SIG_IGN], ids=["default", "ignored"])
def test_the_interpreter_inherits_what_it_would_have(on_child):
    def prepare():
        signal.signal(signal.SIGCHLD, on_child)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])

    with open(os.devnull) as file:
        options = {"pass_fds": [file.fileno()], "preexec_fn": prepare}
        environment = {"LANG": "C", "ODD": "a=b\n"}
        plain = output(start(_INHERITANCE, environment, lambda *both: both, **options))
        assert output(start(_INHERITANCE, environment, **options)) == plain


def test_a_python_that_needs_its_home_gets_the_seed():
    process = start("print(hash('a'))", {"PYTHONHOME": sys.base_prefix})
    assert int(output(process)) == hash("a")


class TestWhileItIsTraced:
    @pytest.fixture
    def held(self):
        """A start that is traced, and waits for a line before it executes the interpreter."""
        command, environment = hash_seed.wrap([sys.executable], {})
        script = 'echo; read _; exec "$0" -c "print(hash(\'a\'))"'
        command[-1:] = ["/bin/sh", "-c", script, sys.executable]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=environment, **pipes) as process:
            process.stdout.readline()
            assert self.tracer(process)
            yield process
            process.kill()

    @staticmethod
    def tracer(process):
        with open(f"/proc/{process.pid}/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("TracerPid"))

    def test_a_signal_is_passed_on(self, held):
        held.terminate()
        assert held.wait(PATIENCE) == -signal.SIGTERM

    def test_it_can_be_stopped_and_continued(self, held):
        held.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, held.pid, os.WSTOPPED)
        held.send_signal(signal.SIGCONT)
        assert int(output(held)) == hash("a")

    def test_the_tracers_death_does_no_harm(self, held):
        psutil.Process(self.tracer(held)).kill()
        wait_until(lambda: not self.tracer(held))
        assert int(output(held)) != hash("a")
