"""A held GIL, a crash and a memory kill in JupyterLab, which must notice no restart."""

import re

from playwright.sync_api import expect

from tests.harness.browser import open_notebook
from tests.harness.cgroups import memory_cgroup
from tests.harness.stuck import HOLDS_THE_GIL, SEGFAULTS

LOAD, STUCK, BUTTON, CRASH, MEMORY, AFTER = range(6)
CELLS = [
    # The kernel joins the cgroup before it forks.
    "import os; open({procs!r}, 'w').write(str(os.getpid()))\n%load_ext nbcancel\n"
    "import ipywidgets, numpy as np; rows = (n for n in range(3))",
    f"next(rows)\n{HOLDS_THE_GIL}",
    "button = ipywidgets.Button(description='Mine')\n"
    "button.on_click(lambda _: setattr(button, 'description', 'Clicked')); button",
    f"next(rows)\n{SEGFAULTS}",
    "next(rows); parts = []\nwhile True: parts.append(np.ones(10**6))",
    "next(rows)",
]


def test_the_notebook_goes_on(tmp_path):
    with memory_cgroup(600 * 10**6) as group:
        cells = [CELLS[LOAD].format(procs=str(group / "cgroup.procs")), *CELLS[1:]]
        with open_notebook(tmp_path, cells) as lab:
            lab.run(LOAD)
            the_supervisors_line_forces(lab)
            lab.run(BUTTON)
            lab.run(CRASH)
            expect(lab.output(CRASH)).to_contain_text("Cell [4] crashed (SIGSEGV) at line 2")
            lab.run(MEMORY)
            expect(lab.output(MEMORY)).to_contain_text("The limit is 600 MB")
            lab.run(AFTER)
            expect(lab.output(AFTER)).to_have_text("[6]:0")
            lab.button("Mine").click()
            expect(lab.button("Clicked")).to_be_visible()
            expect(lab.page.get_by_role("dialog")).to_have_count(0)
            assert "widget" not in str(lab.save().cells[STUCK].outputs)


def the_supervisors_line_forces(lab):
    lab.start(STUCK)
    expect(lab.output(STUCK)).to_contain_text(
        re.compile(r"running\s*\d+ s\s*in native code at line 2")
    )
    lab.button("Cancel").click()
    expect(lab.output(STUCK)).to_contain_text("did not stop at once")
    lab.button("Force stop").click()
    expect(lab.output(STUCK)).to_contain_text("as they were before it")
    lab.wait(STUCK)
