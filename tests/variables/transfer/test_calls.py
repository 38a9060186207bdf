"""Functions, arguments, results and errors of calls on a real worker."""

import pickle
import subprocess
import sys
import threading
import traceback

import numpy as np
import pytest


def test_an_unpicklable_argument_or_result_is_named(session):
    lock = threading.Lock()
    with pytest.raises(pickle.PicklingError, match=r"argument 2, 'guard', of <lambda> \(lock\)"):
        session.run(lambda n, guard: n, 1, lock, device="cpu")
    with pytest.raises(pickle.PicklingError, match="variable 'lock'"):
        session.run(lambda: lock, device="cpu")
    with pytest.raises(pickle.PicklingError, match=r"result\['g'\] \(generator\)"):
        session.run(lambda: {"g": (n for n in [1])}, device="cpu")
    assert session.run(abs, -1, device="cpu") == 1


def test_arguments_are_copies_and_results_are_writable(session):
    def double(array):
        array *= 2
        return array

    original = np.ones((300, 300))
    for argument in (original, original.T, original[::-3, 5]):
        result = session.run(double, argument, device="cpu")
        result += 1
        assert result.shape == argument.shape and (result == 3).all()
    assert (original == 1).all()


def test_an_error_keeps_its_type_cause_notes_and_lines(session):
    class Refused(OSError):
        def __init__(self, path, *, guard):
            super().__init__(13, "refused", path)
            self.guard = guard

    def fail():
        try:
            raise ExceptionGroup("both", [KeyError("k"), ValueError("v")])
        except Exception as cause:
            error = Refused("/x", guard=threading.Lock())
            error.add_note("a note")
            raise error from cause

    with pytest.raises(Refused) as caught:
        session.run(fail, device="cpu")
    error = caught.value
    assert (error.errno, error.filename, error.__notes__) == (13, "/x", ["a note"])
    assert "lock" in error.guard
    assert [type(member) for member in error.__cause__.exceptions] == [KeyError, ValueError]
    assert "raise error from cause" in "".join(traceback.format_exception(error))


SCRIPT = """
import nbcancel, threading, xml.dom.minidom
class Point:
    kinds = []
def tag(): return xml.dom.minidom.parseString(TEXT).firstChild.tagName
def make():
    Point.kinds.append('worker')
    return Point(), tag()
def guarded(): return lock
lock = threading.Lock()
with nbcancel.Session() as session:
    for TEXT in ('<a/>', '<b/>'):
        point, name = session.run(make, device='cpu')
        print(type(point) is Point, name, Point.kinds)
    del TEXT
    for function in (tag, guarded):
        try:
            session.run(function, device='cpu')
        except Exception as error:
            print(type(error).__name__, "'TEXT'" in str(error), "'lock'" in str(error))
"""


def test_a_scripts_functions_run_with_its_current_globals():
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True
    )
    assert [line for line in done.stdout.splitlines() if "nbcancel" not in line] == [
        "True a []",
        "True b []",
        "NameError True False",
        "PicklingError False True",
    ]
