"""Takes the picture of the panel for the manual: ``python -m tests.browser.screenshot``."""

import tempfile
from pathlib import Path

from playwright.sync_api import expect

from tests.harness.browser import open_notebook
from tests.harness.docs import ROOT

CELLS = [
    "%load_ext nbcancel\nimport sqlite3, nbcancel\n"
    "from sklearn import datasets, ensemble\nX, y = datasets.load_digits(return_X_y=True)",
    "%%step\ndatabase = sqlite3.connect(':memory:')",
    "%%timeout 1s\nmodel = ensemble.GradientBoostingClassifier().fit(X, y)",
    "%%step --background --name 'grid search' --timeout 10m\nforests = []\n"
    "for depth in nbcancel.track(range(1, 121)):\n"
    "    forests.append(ensemble.RandomForestClassifier(max_depth=depth).fit(X, y))",
    "%steps",
    "%%step\ntotal = sum(range(10**12))",
]

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, open_notebook(Path(folder), CELLS) as lab:
        lab.command("application:toggle-left-area")
        lab.page.set_viewport_size({"width": 940, "height": 1800})
        for index in range(5):
            lab.run(index)
        lab.start(5)
        expect(lab.output(5)).to_contain_text("14 s")
        top, bottom = lab.cell(4).bounding_box(), lab.cell(5).bounding_box()
        clip = {**top, "height": bottom["y"] + bottom["height"] - top["y"]}
        lab.page.screenshot(path=ROOT / "docs" / "panel.png", clip=clip)
