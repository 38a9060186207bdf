# nbcancel waiter
"""All that is left under the kernel's first pid once the notebook has moved to another process.

Invariant: it lives exactly as long as the current kernel, so that Jupyter, which watches this pid,
sees the truth. It adopts every later kernel, so there is never more than one waiter.

It is run as a program, with every signal blocked, and may use only the standard library.
"""

import contextlib
import ctypes
import os
import signal
import sys
import time

_PR_SET_CHILD_SUBREAPER = 36
_PASSED_ON = {signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}


def wait_for(kernel: int, succession: int) -> int:
    launcher = os.getppid() if "JPY_PARENT_PID" in os.environ else None
    while launcher in (None, os.getppid()):
        ended = {}
        with contextlib.suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                ended[child[0]] = os.waitstatus_to_exitcode(child[1])
        # A successor announces itself before it ends its predecessor.
        while announcement := signal.sigtimedwait({succession}, 0):
            kernel = announcement.si_pid
        if kernel in ended:
            return ended[kernel] if ended[kernel] >= 0 else 128 - ended[kernel]
        received = signal.sigtimedwait({signal.SIGCHLD, *_PASSED_ON}, 1)
        if received and received.si_signo in _PASSED_ON:
            os.kill(kernel, received.si_signo)
    return 1


def main() -> None:
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # C libraries leave files open, with their locks
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    status = wait_for(kernel=int(sys.argv[2]), succession=int(sys.argv[1]))
    with contextlib.suppress(KeyError, OSError), open(os.environ["NBCANCEL_LOG"], "a") as log:
        stamp = f"{time.strftime('%H:%M:%S')}.{int(time.time() % 1 * 1000):03} [{os.getpid()}]"
        log.write(f"{stamp} recovery.snapshot.waiter: ending with status {status}\n")
    if os.getpgrp() == os.getpid():  # as ipykernel does for the children in its group
        os.killpg(0, signal.SIGTERM)
    os._exit(status)


if __name__ == "__main__":
    main()
