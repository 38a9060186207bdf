from importlib.util import find_spec
from pathlib import Path

import nbformat
import pytest

FOLDER = Path(__file__).parents[2] / "notebooks"
# One cell may import a framework and trace a model.
SLOWEST_CELL = 200


class Notebook:
    """A notebook of notebooks/ in a kernel. A cell is named by a piece of its code."""

    def __init__(self, kernel, name):
        self.kernel = kernel
        cells = nbformat.read(FOLDER / f"{name}.ipynb", 4).cells
        self._sources = [cell.source for cell in cells if cell.cell_type == "code"]
        self._latest = {}

    def __getitem__(self, piece):
        """The latest run of a cell."""
        return self._latest[self._source(piece)]

    def run_all(self, but=()):
        """Queue the cells at once, as a front end does. None may show an error."""
        left_out = set(map(self._source, but))
        sources = [source for source in self._sources if source not in left_out]
        self._latest = {source: self.kernel.start(source) for source in sources}
        for cell in self._latest.values():
            cell.wait(SLOWEST_CELL)
            assert (cell.status, cell.traceback) == ("ok", ""), f"{cell}: {cell.text}"

    def start(self, piece):
        return self.kernel.start(self._source(piece), stop_on_error=False)

    def run(self, piece):
        return self.kernel.run(self._source(piece))

    def value(self, expression):
        return self.kernel.value(expression)

    def _source(self, piece):
        if piece in self._sources:
            return piece
        (source,) = [source for source in self._sources if piece in source]
        return source


@pytest.fixture
def run_all(start_kernel):
    def run_all(name, needs=(), but=()):
        for module in needs:
            if not find_spec(module):
                pytest.skip(f"needs {module}")
        notebook = Notebook(start_kernel(load=False), name)
        notebook.run_all(but)
        return notebook

    return run_all
