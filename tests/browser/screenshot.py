"""Takes the picture of the panel for the manual: ``python -m tests.browser.screenshot``."""

import tempfile
from pathlib import Path

from tests.harness.browser import open_notebook
from tests.harness.docs import ROOT

CELLS = [
    "%load_ext nbcancel\nimport nbcancel\nfrom sklearn import datasets, ensemble, svm",
    "X, y = datasets.load_digits(return_X_y=True)",
    "%%step --background --name 'grid search' --timeout 10m\nforests = []\n"
    "for depth in nbcancel.track(range(1, 121)):\n"
    "    forests.append(ensemble.RandomForestClassifier(max_depth=depth).fit(X, y))",
    "%steps",
    "model = svm.SVC(kernel='poly', degree=1, C=1e12, tol=1e-12).fit(X[:, 20:22], y)",
]
PANEL, STUCK = 3, 4

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, open_notebook(Path(folder), CELLS) as lab:
        lab.command("application:toggle-left-area")
        lab.page.set_viewport_size({"width": 940, "height": 1800})
        for index in range(STUCK):
            lab.run(index)
        lab.start(STUCK)
        lab.expect_shown(STUCK, "9 s")
        lab.stop()
        lab.expect_shown(STUCK, "Forcing it now")
        lab.button("Force stop", PANEL).click(trial=True)  # which waits until it has settled
        lab.page.mouse.move(0, 0)
        lab.page.locator(".jp-WindowedPanel-outer").evaluate("page => { page.scrollTop = 0; }")
        top, bottom = lab.cell(PANEL).bounding_box(), lab.cell(STUCK).bounding_box()
        clip = {**top, "height": bottom["y"] + bottom["height"] - top["y"]}
        lab.page.screenshot(path=ROOT / "docs" / "panel.png", clip=clip)
