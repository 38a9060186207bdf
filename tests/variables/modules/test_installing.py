"""A worker reloads a user's module when the notebook does, and only then."""

import os
import time


def edit(kernel, value):
    path = kernel.folder / "mine.py"
    path.write_text(f"def f():\n    return {value}\nclass C:\n    def g(self): return {value}\n")
    os.utime(path, (time.time() + value,) * 2)  # a .pyc knows its source's time to the second


def test_autoreload_reaches_the_worker(kernel):
    edit(kernel, 10)
    kernel.run("%load_ext autoreload\n%autoreload 2\nimport mine\nfrom mine import f\nc = mine.C()")
    assert kernel.run("%%step\nf(), c.g()").result == "(10, 10)"
    for value in (20, 30):
        edit(kernel, value)
        assert kernel.run("%%step\nf(), c.g()").result == f"({value}, {value})"


def test_an_edit_counts_only_after_a_reload(kernel):
    edit(kernel, 10)
    kernel.run("import importlib, mine")
    assert kernel.run("%%step\nmine.f()").result == "10"
    edit(kernel, 20)
    assert kernel.run("%%step\nmine.f()").result == "10"
    kernel.run("importlib.reload(mine)")
    assert kernel.run("%%step\nmine.f()").result == "20"
