"""A kernel on a Linux that refuses calls or hides files, as containers and seccomp filters do."""

import platform

import pytest

from tests.sandboxes import launchers, tour
from tests.sandboxes.refusing import CALLS

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the calls' numbers differ")

NEEDED_BY_THE_SUPERVISOR = ["setpgid", "getpgid", "unix_sockets", "packet_sockets", "fork"]
NEEDED_BY_THE_SUPERVISOR += ["sigtimedwait", "sigaltstack", "waitid"]
# Without these, `!command` fails on a stock kernel too.
NEEDED_BY_IPYTHON = ["prlimit", "setsid", "fork"]
OPTIONAL = [call for call in CALLS if call not in NEEDED_BY_THE_SUPERVISOR]
FILES_OF_PROC = ["/proc/meminfo", "/proc/stat", "/proc/locks", "/proc/vmstat", "/proc/uptime"]


@pytest.mark.parametrize(
    ("calls", "error"),
    [(OPTIONAL, "ENOSYS"), ({*OPTIONAL} - {*NEEDED_BY_IPYTHON, "setitimer"}, "EPERM")],
    ids=["missing", "refused"],
)
def test_without_the_optional_calls_everything_works(start_kernel, calls, error):
    kernel = start_kernel(launcher=launchers.refusing(*calls, error=error))
    assert "a plain cell can always be forced" in tour.abilities(kernel)
    tour.take(kernel, tour.ALWAYS + tour.SUPERVISED + [tour.shell_escape] * (error == "EPERM"))


def test_without_any_of_the_calls_it_says_what_is_left_and_that_works(start_kernel):
    kernel = start_kernel(launcher=launchers.refusing(*CALLS))
    assert "(holds the GIL); a crash keeps your variables only" in tour.abilities(kernel)
    tour.take(kernel, tour.ALWAYS)


def test_with_files_hidden_everything_works(start_kernel):
    hidden = *launchers.masked(*FILES_OF_PROC), *launchers.emptied("/sys", "/dev/shm")
    tour.take(start_kernel(launcher=launchers.mounting(*hidden)), tour.EVERYTHING)


@pytest.mark.parametrize("call", NEEDED_BY_THE_SUPERVISOR)
def test_a_call_that_the_supervisor_needs_is_missed_as_it_loads(start_kernel, call):
    kernel = start_kernel(launcher=launchers.refusing(call), load=False)
    assert "could not start its helper process" in kernel.run("%load_ext nbcancel").stderr
    tour.take(kernel, [tour.commands, tour.stop])
