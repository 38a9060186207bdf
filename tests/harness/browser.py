"""A real Jupyter server on loopback, and a real Chromium looking at one notebook."""

import contextlib
import json
import re
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.harness.kernel import kernel_environment
from tests.harness.waiting import PATIENCE, wait_until

QUIET_CHROMIUM = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

expect.set_options(timeout=PATIENCE * 1000)


class NotebookPage:
    def __init__(self, page, path):
        self.page = page
        self.path = path

    def cell(self, index):
        """A code cell."""
        return self.page.locator(".jp-Notebook .jp-CodeCell").nth(index)

    def output(self, index):
        return self.cell(index).locator(".jp-Cell-outputArea")

    def set_cells(self, *sources):
        """Replace all cells. The kernel stays."""
        self.page.evaluate(
            """sources => {
                const cells = window.jupyterapp.shell.currentWidget.model.sharedModel;
                const old = cells.cells.length;
                cells.insertCells(0, sources.map(source => ({cell_type: "code", source})));
                cells.deleteCellRange(sources.length, sources.length + old);
            }""",
            sources,
        )
        expect(self.page.locator(".jp-Notebook .jp-CodeCell")).to_have_count(len(sources))

    def start(self, index):
        self.cell(index).locator(".cm-content").click()
        self.page.keyboard.press("Control+Enter")

    def wait(self, index):
        expect(self.cell(index).locator(".jp-InputPrompt")).to_contain_text(re.compile(r"\d"))

    def run(self, index):
        self.start(index)
        self.wait(index)

    def command(self, name):
        self.page.evaluate("name => { window.jupyterapp.commands.execute(name); }", name)

    def stop(self):
        self.page.locator('[data-command="notebook:interrupt-kernel"]').first.click()

    def button(self, label, index=None):
        """Anywhere, or in one cell's output."""
        within = self.page if index is None else self.output(index)
        return within.get_by_role("button", name=label, exact=True)

    def expect_shown(self, index, words, *, is_shown=True):
        """Of what can be seen, which leaves out text that a style hides."""
        output = expect(self.output(index))
        check = output.to_contain_text if is_shown else output.not_to_contain_text
        check(words, use_inner_text=True)

    def number(self, index):
        return int(re.search(r"\d+", self.cell(index).locator(".jp-InputPrompt").inner_text())[0])

    def restart_kernel(self):
        self.page.evaluate(
            "() => window.jupyterapp.shell.currentWidget.sessionContext.restartKernel()"
        )
        self.wait_for_kernel()

    def use_dark_theme(self):
        command = "window.jupyterapp.commands.execute('apputils:change-theme', {theme: name})"
        self.page.evaluate(f"name => {command}", "JupyterLab Dark")
        expect(self.page.locator("body")).to_have_attribute("data-jp-theme-light", "false")
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def save(self):
        """Save the notebook, and return what is in the file."""
        self.page.evaluate("() => window.jupyterapp.shell.currentWidget.context.save()")
        return nbformat.read(self.path, 4)

    def wait_for_kernel(self):
        self.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus == 'idle'"
        )


@contextlib.contextmanager
def open_notebook(folder, notebook, ipykernel=7, front_end="lab"):
    """``notebook`` is a file to copy, or the text of each cell."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("needs chromium on PATH")
    if isinstance(notebook, Path):
        shutil.copy(notebook, folder / "test.ipynb")
    else:
        made = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, notebook)))
        made.metadata.kernelspec = {"name": "python3", "display_name": "Python"}
        nbformat.write(made, folder / "test.ipynb")
    with _server(folder, ipykernel, front_end) as (url, token), sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET_CHROMIUM)
        with contextlib.closing(browser):
            page = browser.new_page(viewport={"width": 1100, "height": 1800})
            page.set_default_timeout(PATIENCE * 1000)
            route = "lab/tree" if front_end == "lab" else "notebooks"
            page.goto(f"{url}{route}/test.ipynb?token={token}")
            opened = NotebookPage(page, folder / "test.ipynb")
            opened.wait_for_kernel()
            yield opened


@contextlib.contextmanager
def _server(folder, ipykernel, front_end):
    token, home = secrets.token_hex(16), folder / ".jupyter"
    environment = kernel_environment(
        ipykernel,
        IPYTHONDIR=str(folder / ".ipython"),
        JUPYTER_CONFIG_DIR=str(home),
        JUPYTER_DATA_DIR=str(home),
        JUPYTER_RUNTIME_DIR=str(home),
    )
    app = "LabApp" if front_end == "lab" else "JupyterNotebookApp"
    command = [sys.executable, "-m", "jupyterlab" if front_end == "lab" else "notebook"]
    command += ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"]
    command += [f"--IdentityProvider.token={token}", f"--{app}.expose_app_in_browser=True"]
    # Nothing may ask the internet for news, updates or extensions.
    command += ["--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    with (
        open(folder / "server.log", "wb") as log,
        subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log) as server,
    ):
        try:
            yield wait_until(lambda: _url(home), "the Jupyter server"), token
        finally:
            server.terminate()


def _url(home):
    for path in home.glob("jpserver-*.json"):
        with contextlib.suppress(ValueError):
            return json.loads(path.read_text())["url"]
    return None
