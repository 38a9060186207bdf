"""Native code that runs for hours and that no interrupt reaches, forcing them, and crashes."""

import re

HOLDS_THE_GIL = "sum(range(10**12))"
FREES_THE_GIL = "__import__('hashlib').pbkdf2_hmac('sha1', b'a', b'b', 2**31 - 1)"
SEGFAULTS = "__import__('ctypes').string_at(0)"
#: A line that makes a later load a late one.
START_A_THREAD = (
    "import threading; waiting = threading.Thread(target=threading.Event().wait, daemon=True)"
    "; waiting.start()\n"
)


def crash(kernel, code=SEGFAULTS):
    """Run a cell that ends the kernel's process, and return it."""
    cell = kernel.attempt(code)
    assert cell.ename == "KernelCrashed", cell.traceback
    assert "Your variables are as they were before it" in cell.evalue
    return cell


def force(kernel, before="pass", stuck=HOLDS_THE_GIL):
    """Get a cell stuck in native code, press Stop twice, and return the abandoned cell."""
    cell = kernel.start_stuck(f"{before}\n{stuck}", stop_on_error=False)
    kernel.stop()
    kernel.stop_again()
    assert cell.wait().ename == "Cancelled", cell.traceback
    assert "was stuck in native code" in cell.stdout
    return cell


def report_of(cell):
    """What a forced plain cell was told afterwards, from both streams and in order."""
    shown = "".join(output["text"] for output in cell.outputs("stream"))
    found = re.search(r"(?s)nbcancel: [^\n]* was forced to stop\..*", shown)
    assert found, shown
    return found[0]


def roll_back(kernel, before="pass"):
    """Set the grace to 0 and have a deadline force a cell, which is quicker than two Stops."""
    kernel.run("%config NbCancel.grace = 0")
    for seconds in (0.05, 0.5, 5):  # on a busy machine, it may come before the native code does
        cell = kernel.attempt(
            f"{before}\nwith __import__('nbcancel').timeout({seconds}): {HOLDS_THE_GIL}"
        )
        assert cell.ename == "DeadlineExceeded", cell.traceback
        if "as they were before it" in cell.stdout:
            return cell
    raise AssertionError(f"there was no rollback: {cell.text}")
