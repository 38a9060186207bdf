"""``%take`` and ``--name`` in JupyterLab. The tests share a page, and each has its own cells."""

import re

import pytest
from playwright.sync_api import expect

from tests.harness.browser import open_notebook
from tests.harness.stuck import FREES_THE_GIL

SETUP, FIT, REFIT, LIST, TAKE_NEW, CHECK, TAKE_MODEL, NAME_ALL, NAME_1, NAMED, CANCEL = range(11)
CELLS = [
    "%load_ext nbcancel\nimport time\nfrom sklearn import datasets, ensemble\n"
    "X, y = datasets.load_iris(return_X_y=True)",
    "model = ensemble.RandomForestClassifier(20, random_state=0).fit(X, y)",
    "model.set_params(n_estimators=2).fit(X, y); scores = [0.5]\n"
    f"print('refit', 'began', flush=True); {FREES_THE_GIL}",
    "%take",
    "%take scores",
    "print('trees:', len(model.estimators_), 'scores:', scores)",
    "%take model\nprint('trees:', len(model.estimators_))",
    "%%step --background --name all\nprint('it', 'ran')",
    "%%step --background --name 1\nprint('it', 'ran')",
    "%%step --background --name search\nwhile True: time.sleep(0.01)",
    "%cancel all",
]


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with open_notebook(tmp_path_factory.mktemp("lab"), CELLS) as lab:
        lab.run(SETUP)
        yield lab


def test_a_forced_refit_replaces_a_good_model_only_if_that_is_named(lab):
    lab.run(FIT)
    lab.start(REFIT)
    expect(lab.output(REFIT)).to_contain_text("refit began")
    lab.button("Cancel").click()
    lab.button("Force stop").click()
    expect(lab.output(REFIT)).to_contain_text("%take")
    lab.wait(REFIT)
    refit = re.search(r"\[\d+\]", lab.cell(REFIT).locator(".jp-InputPrompt").inner_text())[0]

    lab.run(LIST)
    row = f"model RandomForestClassifier cell {refit} may be half done; would replace your model"
    expect(lab.output(LIST)).to_contain_text(row)
    lab.run(TAKE_NEW)
    lab.run(CHECK)
    expect(lab.output(CHECK)).to_contain_text("trees: 20 scores: [0.5]")

    lab.run(TAKE_MODEL)
    expect(lab.output(TAKE_MODEL)).to_contain_text("in place of the model that you had")
    expect(lab.output(TAKE_MODEL)).to_contain_text(re.compile(r"trees: 2\b"))


def test_a_name_that_cancel_would_misread_is_refused(lab):
    for cell in (NAME_ALL, NAME_1):
        lab.run(cell)
        expect(lab.output(cell)).to_contain_text("UsageError: --name cannot be")
    lab.run(NAMED)
    lab.run(CANCEL)
    expect(lab.output(CANCEL)).to_have_text(
        re.compile(r'^Cell \[\d+\] \("search"\) has [^\n]*\s*$')
    )
    for cell in (NAME_ALL, NAME_1):
        expect(lab.output(cell)).not_to_contain_text("it ran")
