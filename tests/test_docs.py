import collections
import os
import re
import shlex
import subprocess
import sys

import nbformat
import pytest

import nbcancel
from tests.harness.docs import PAGES, ROOT, blocks, examples
from tests.harness.kernel import kernel_environment
from tests.harness.recoveries import needs

_, LOAD_IN_EVERY_KERNEL, COMMANDS_IN_THE_CLONE = examples("README.md", "sh")


def test_no_example_is_without_a_test():
    """Give a new one a test, and then count it here."""
    counts = collections.Counter(
        page for page in PAGES for language, _ in blocks(page) if language != "text"
    )
    assert counts == {
        "README.md": 3,  # here, but for the install, which is in tests/packaging
        "stopping.md": 2,
        "crashes.md": 1,
        "reset.md": 3,
        "background.md": 5,
        "cluster.md": 2,  # tests/devices/remote/test_devices.py
        "reference.md": 1,  # tests/devices/test_docs.py
        "adapters.md": 5,  # tests/adapters/test_registry.py
    }


class TestLoadingInEveryKernel:
    @staticmethod
    def run_the_commands(folder, commands=LOAD_IN_EVERY_KERNEL):
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        environment = kernel_environment(IPYTHONDIR=str(folder / ".ipython"), PATH=path)
        subprocess.run(["sh", "-ec", commands], cwd=folder, env=environment, check=True)

    def test_it_loads_early_and_lasts_through_a_full_reset(self, tmp_path, start_kernel):
        self.run_the_commands(tmp_path)
        kernel = start_kernel(load=False)
        kernel.run("import os; kept = 42")
        assert kernel.attempt("os._exit(1)").ename == "KernelCrashed"  # fatal after a late load
        kernel.run("%reset_devices --deep --yes")
        assert kernel.attempt("os._exit(1)").ename == "KernelCrashed"
        assert kernel.value("kept") == 42

    @pytest.mark.parametrize(
        ("file", "setting"),
        [
            ("ipython_config.py", "InteractiveShellApp.extensions"),
            ("ipython_config.py", "InteractiveShellApp.extra_extensions"),
            ("ipython_kernel_config.py", "IPKernelApp.extensions"),
            ("ipython_kernel_config.py", "IPKernelApp.extra_extensions"),
        ],
    )
    def test_the_users_extensions_stay(self, tmp_path, start_kernel, file, setting):
        profile = tmp_path / ".ipython" / "profile_default"
        profile.mkdir(parents=True)
        (profile / file).write_text(f"c.{setting} = ['autoreload']")  # with no newline at its end
        self.run_the_commands(tmp_path)
        magics = start_kernel(load=False).value("list(get_ipython().magics_manager.magics['line'])")
        assert {"autoreload", "steps"} <= set(magics)

    def test_a_kernel_that_lacks_it_warns_only_in_the_log(self, tmp_path, start_kernel):
        self.run_the_commands(tmp_path, LOAD_IN_EVERY_KERNEL.replace("nbcancel", "not_installed"))
        assert start_kernel(load=False).run("print(42)").text == "42\n"
        assert "not_installed" in (tmp_path / "kernel.log").read_text()


def test_the_files_in_the_readmes_commands_exist():
    named = re.findall(r"\b(?:tests|notebooks)/\S+", COMMANDS_IN_THE_CLONE)
    assert len(named) > 3
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_the_stuck_cell_times_out(kernel):
    (cell,) = examples("stopping.md")
    kernel.run("kept = 42")
    assert kernel.attempt(cell).ename == "DeadlineExceeded"
    assert kernel.value("kept") == 42


def test_every_cell_of_an_unattended_run_has_a_deadline(tmp_path):
    cells = ["kept = 42", "sum(range(10**12))", "print(kept)"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbformat.write(notebook, tmp_path / "report.ipynb")
    (command,) = examples("stopping.md", "sh")
    words = shlex.split(command.replace("\\\n", "").replace("30m", "3s"))
    environment = kernel_environment(IPYTHONDIR=str(tmp_path))
    arguments = [sys.executable, "-m", *words[1:], "--allow-errors"]
    subprocess.run(arguments, cwd=tmp_path, env=environment, check=True)
    _, stuck, after = nbformat.read(tmp_path / "report.nbconvert.ipynb", 4).cells
    assert stuck.outputs[-1].ename == "DeadlineExceeded"
    assert after.outputs[0].text == "42\n"


def test_the_crash_is_survived(kernel):
    (cell,) = examples("crashes.md")
    kernel.run("kept = 42")
    crashed = kernel.attempt(cell)
    assert crashed.ename == "KernelCrashed" and "crashed (SIGSEGV) at line 3" in crashed.evalue
    assert kernel.value("kept") == 42


@needs("jax")
def test_the_cells_about_the_full_reset_run(kernel):
    for cell in examples("reset.md"):
        kernel.run(cell)
    assert kernel.value("jax.device_count()") == 2


def test_the_cells_about_workers_run(kernel):
    for cell in examples("background.md"):
        kernel.run(cell)
    assert kernel.value("type(squares).__name__") == "Handle"


def test_the_reference_has_each_public_name():
    text = PAGES["reference.md"].read_text() + PAGES["adapters.md"].read_text()
    code = " ".join(re.findall(r"`([^`\n]+)`", text))
    assert [name for name in nbcancel.__all__ if not re.search(rf"\b{name}\b", code)] == []


def test_the_readme_leads_to_each_page():
    linked = set(re.findall(r"\]\((?:docs/)?(\w+\.md)", PAGES["README.md"].read_text()))
    assert linked == PAGES.keys() - {"README.md"}


@pytest.mark.parametrize("name", sorted(PAGES))
def test_links_lead_somewhere(name):
    page = PAGES[name]
    for path, anchor in re.findall(r'(?:\]\(|src=")(?!http)([^)#"]*)#?([^)"]*)', page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_files_that_internals_names_exist():
    named = re.findall(r"`(\w+/[\w/]+\.py)`", PAGES["internals.md"].read_text())
    assert len(named) > 40
    folders = ROOT / "nbcancel", ROOT
    assert [path for path in named if not any((each / path).exists() for each in folders)] == []
