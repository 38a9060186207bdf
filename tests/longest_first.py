"""A pytest plugin that starts the long files first, so that no core idles at the end of a run."""

LONG = [
    "tests/adapters/stdlib/test_like_stock.py",
    "tests/state/",
    "tests/notebooks/",
    "tests/remote/",
    "tests/browser/",
    "tests/stress/",
    "tests/rescue/",
    "tests/variables/test_like_a_plain_cell.py",
    "tests/variables/test_residents.py",
    "tests/adapters/libraries/test_tensorflow.py",
    "tests/devices/test_reset.py",
    "tests/adapters/stdlib/test_libraries.py",
    "tests/packaging/",
    "tests/extension/",
    "tests/devices/",
]


def pytest_collection_modifyitems(items):
    def rank(item):
        return next((i for i, path in enumerate(LONG) if item.nodeid.startswith(path)), len(LONG))

    items.sort(key=rank)
