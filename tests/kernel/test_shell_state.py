"""What cells have set on IPython itself, through a restart."""

import pytest

from tests.harness.shared import shared_kernel

SET_UP = """
%config InlineBackend.figure_formats = ['retina']
%config PlainTextFormatter.max_width = 33
%xmode Minimal
%precision 2
from IPython.core.interactiveshell import InteractiveShell
InteractiveShell.ast_node_interactivity = 'last_expr_or_assign'
shell, __version__ = get_ipython(), '1.0'
shell.register_magic_function(lambda line: line, magic_name='echo')
import sys, types
sys.modules['google.colab.output._js'] = types.SimpleNamespace(_functions={'save': lambda: None})
shell.events.register('post_run_cell', lambda result: None)
shell.display_formatter.formatters['text/html'].for_type(complex, lambda value: 'i');
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with shared_kernel(tmp_path_factory) as kernel:
        kernel.run(SET_UP)
        kernel.report = kernel.run("%reset_devices --deep --yes").text
        yield kernel


def test_its_settings_stay(kernel):
    assert kernel.run("third = 1 / 3").result == "0.33"
    assert kernel.value("shell.InteractiveTB.mode") == "Minimal"
    assert kernel.value("shell.display_formatter.formatters['text/plain'].max_width") == 33
    assert kernel.value("shell.config.InlineBackend.figure_formats") == ["retina"]


def test_a_variable_may_hold_the_shell_or_have_a_special_name(kernel):
    assert kernel.value("shell is get_ipython(), __version__") == (True, "1.0")


def test_the_notebooks_hooks_are_named_and_nothing_else(kernel):
    assert kernel.report.splitlines()[2:] == [
        f"Not kept: {what}. Register it again."
        for what in (
            "the magic %echo",
            "your post_run_cell callback",
            "your text/html formatter for complex",
            "the Colab callback save",
        )
    ]
