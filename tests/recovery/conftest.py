import pytest


@pytest.fixture
def force():
    """Gets a cell stuck in native code, and presses Stop twice."""

    def force(kernel, before="pass", stuck="sum(range(10**12))"):
        cell = kernel.start_stuck(f"{before}\n{stuck}", stop_on_error=False)
        kernel.stop()
        kernel.stop_again()
        assert cell.wait().ename == "Cancelled", cell.traceback
        assert "abandoned" in cell.stderr
        return cell

    return force
