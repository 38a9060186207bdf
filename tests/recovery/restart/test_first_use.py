"""After a restart, a value that needs an import is loaded when it is first used."""

import pytest

from tests.harness.recoveries import recover
from tests.harness.shared import shared_kernel
from tests.harness.stuck import crash
from tests.variables.state.ways import deep_reset, write_files

FILES = {
    "site-packages/vendor.py": """
import os, random, time
while os.path.exists('slow import'): time.sleep(0.01)
class Thing:
    def __init__(self, n=1): self.n = n
    def __len__(self): return self.n
    def __radd__(self, other): return other + self.n
    def __setstate__(self, state):
        if os.path.exists('broken'): raise ValueError('broken for now')
        while os.path.exists('slow load'): time.sleep(0.01)
        random.random(); vars(self).update(state)
""",
    "site-packages/plugin.py": "import vendor; vendor.Thing.extra = 'plugged in'",
    "mine.py": "import vendor\nCOUNT, MADE = 0, []\nvendor.Thing.own = 'of mine'",
}
SETUP = """
import sys; sys.path.append('site-packages')
import pickle, random, numpy as np, vendor, mine
import plugin; del plugin
from vendor import Thing
class Child(Thing): pass
mine.COUNT = 5; mine.MADE.append(thing := Thing(2)); box = {'thing': thing}
big = np.arange(10**6); tail = big[-2:]
stored = pickle.dumps(Child(3))
"""
CLICK = {"event": "click"}
IMPORTED = "[name for name in ('vendor', 'plugin', 'mine') if name in sys.modules]"
# Each gets a value of its own, as NAME, and must find the real thing there.
USES = {
    "name": "type(NAME)",
    "function": "(lambda: type(NAME))()",
    "earlier function": "kind_of_NAME()",
    "method": "Looks_NAME().look()",
    "function in a container": "calls_NAME[0]()",
    "item of globals": "type(globals()['NAME'])",
    "function that is passed on": "next(map(lambda call: call(), [kind_of_NAME]))",
    "method called fetch": "fetcher_NAME.fetch()",
    "magic": "%time type(NAME)",
    "main module": "type(getattr(sys.modules['__MAIN__'.lower()], 'NAME'))",
}
HELPERS = """
NAME = Thing()
def kind_of_NAME(): return type(NAME)
class Looks_NAME:
    def look(self): return type(NAME)
class Fetcher_NAME(Thing):
    def fetch(self): return type(NAME)
fetcher_NAME = Fetcher_NAME()
calls_NAME = [lambda: type(NAME)]
"""
BUTTON = """
import ipywidgets
button, seen = ipywidgets.Button(description='Mine'), []
button.on_click(lambda _: seen.append(type(clicked).__name__))
"""
# The same for code that nobody can see coming, which gets the placeholder.
UNFORESEEN = {
    "held.n": "1",
    "len(held)": "1",
    "2 + held": "3",
    "isinstance(held, Thing)": "True",
    "pickle.loads(pickle.dumps(held)).n": "1",
    "setattr(held, 'n', 4), held.n": "(None, 4)",
}


def name_for(case):
    return "".join(letter if letter.isalnum() else "_" for letter in f"v {case}")


def is_loaded(kernel, name):
    kinds = kernel.run("%whos").stdout.splitlines()
    return next(line.split()[1] for line in kinds if line.startswith(f"{name} ")) != "NotLoaded"


def restarted(kernel, more=""):
    write_files(kernel.folder, FILES)
    kernel.run(SETUP + more)
    deep_reset(kernel)
    return kernel


class TestEachUse:
    @pytest.fixture(scope="class")
    @classmethod
    def kernel(cls, tmp_path_factory):
        names = [
            *map(name_for, [*USES, *UNFORESEEN]),
            "asked",
            "renamed",
            "failing",
            "stopped",
            "sent",
            "clicked",
        ]
        made = "".join(HELPERS.replace("NAME", name) for name in names)
        made += BUTTON
        with shared_kernel(tmp_path_factory) as kernel:
            yield restarted(kernel, made)

    @pytest.mark.parametrize("case", USES)
    def test_the_code_gets_the_real_value(self, kernel, case):
        name = name_for(case)
        code = USES[case].replace("NAME", name)
        assert not is_loaded(kernel, name)
        assert kernel.run(code).result == "vendor.Thing"

    @pytest.mark.parametrize("use", UNFORESEEN)
    def test_a_placeholder_passes_a_use_on(self, kernel, use):
        name = name_for(use)
        assert not is_loaded(kernel, name)
        held = f"vars(sys.modules['__MAIN__'.lower()])['{name}']"
        assert kernel.run(f"(lambda held: ({use}))({held})").result == UNFORESEEN[use]
        assert is_loaded(kernel, name)

    def test_a_placeholder_under_another_name_is_replaced_too(self, kernel):
        kernel.run("second = vars(sys.modules['__MAIN__'.lower()])['RENAMED'.lower()]")
        assert not is_loaded(kernel, "second")
        kernel.run("renamed")
        assert is_loaded(kernel, "second")

    def test_an_expression_of_a_request_gets_it(self, kernel):
        reply = kernel.run("", user_expressions={"it": "type(asked)"}).replies[0]
        assert reply["user_expressions"]["it"]["data"]["text/plain"] == "vendor.Thing"

    def test_a_widgets_callback_gets_it(self, kernel):
        kernel.send_comm(kernel.value("button.model_id"), {"method": "custom", "content": CLICK})
        assert kernel.value("seen") == ["Thing"]

    def test_a_step_gets_it(self, kernel):
        kernel.run("%%step\nsent.n += 1")
        assert kernel.value("sent.n") == 2

    def test_a_failure_is_named_and_the_next_use_tries_again(self, kernel):
        (kernel.folder / "broken").touch()
        cell = kernel.attempt("failing.n")
        (kernel.folder / "broken").unlink()
        assert "failing could not be loaded (ValueError: broken for now)" in cell.evalue
        assert kernel.value("failing.n") == 1

    def test_a_slow_load_says_so_and_a_stop_costs_nothing(self, kernel):
        (kernel.folder / "slow load").touch()
        cell = kernel.start("ran = stopped", stop_on_error=False)
        kernel.wait_until(lambda: "loading stopped" in str(cell.displays), "it to say so")
        assert cell.text == ""
        kernel.stop()
        assert cell.wait().ename == "Cancelled"
        (kernel.folder / "slow load").unlink()
        assert kernel.value("'ran' in dir(), stopped.n") == (False, 1)


def test_nothing_is_imported_until_it_is_needed(kernel):
    restarted(kernel)
    for cell in ("def f(): return thing", "'thing' in globals()", "dir()", "%who", "big.sum()"):
        kernel.run(cell)
    kernel.run("[type(each) for each in list(globals().values())]", silent=True)
    assert kernel.value(IMPORTED) == []
    kernel.run("random.seed(1); expected = random.random(); random.seed(1)")
    assert kernel.value("thing.extra, thing.own") == ("plugged in", "of mine")
    assert kernel.value("box['thing'] is thing is mine.MADE[0], mine.COUNT") == (True, 5)
    assert kernel.value("random.random() == expected")
    assert (
        kernel.value("{type(each).__name__ for each in globals().values()} & {'NotLoaded'} or 0")
        == 0
    )
    assert kernel.value("type(sys.modules['__main__']) is type(sys)")


def test_what_is_not_loaded_comes_through_further_recoveries(kernel):
    restarted(kernel, "gone = Thing()")
    kernel.run("gone = 7")
    crash(kernel, "big[-1] = 0; __import__('ctypes').string_at(0)")
    assert "Not kept" not in recover(kernel, "move").report + recover(kernel, "deep").report
    assert kernel.value(f"{IMPORTED}, gone") == ([], 7)
    assert kernel.value("__import__('importlib').import_module('mi' + 'ne').COUNT") == 5
    assert kernel.value("pickle.loads(stored).n, box['thing'] is mine.MADE[0]") == (3, True)
    assert kernel.value("tail.tolist(), np.shares_memory(big, tail)") == ([999998, 999999], True)


def test_autoreload_sees_an_edit_to_a_module_that_was_waiting(kernel):
    kernel.run("%load_ext autoreload\n%autoreload 2")
    write_files(kernel.folder, FILES)
    kernel.run(SETUP)
    assert deep_reset(kernel).stderr == ""
    write_files(kernel.folder, {"mine.py": FILES["mine.py"] + "\ndef added(): return 22"})
    assert kernel.value("mine.added()") == 22


def test_a_stop_lets_an_import_finish(kernel):
    restarted(kernel)
    (kernel.folder / "slow import").touch()
    cell = kernel.start("ran = thing", stop_on_error=False)
    kernel.wait_until(lambda: "loading thing" in str(cell.displays), "it to say so")
    kernel.stop()
    cell.wait_for_advice("shield")
    (kernel.folder / "slow import").unlink()
    assert cell.wait().ename == "Cancelled"
    assert kernel.value(f"'ran' in dir(), {IMPORTED}[:2]") == (False, ["vendor", "plugin"])


def test_the_archive_is_freed_with_its_last_variable(kernel):
    def files():
        kernel.run("pass")
        return kernel.value(
            "[os.path.getsize(f) for f in glob.glob('/proc/self/fd/*') if os.path.isfile(f)]"
        )

    restarted(kernel, "import glob, os; other = np.ones(3 * 10**5)")
    assert {8 * 10**6, 24 * 10**5} <= {size // 10**5 * 10**5 for size in files()}
    kernel.run("del other; tail")
    assert max(files()) < 2 * 10**6
