"""The plain words that take the place of a widget of ours once nothing keeps it alive.

A notebook may be saved, restarted or reloaded at any moment, and the kernel is not told. JupyterLab
then shows an error for the widget, or its last state. So an output of static HTML goes just before
each widget. Its style shows the words and hides the widget, unless that is connected. Where styles
are stripped, as in an untrusted notebook, no widget is drawn either, and the words show.
"""

from __future__ import annotations

_WIDGETS_OUTPUT = ":has(>.lm-Panel.jp-OutputArea-output)"
_ADVICE = ":has(.nbcancel-advice)"


def _output(view: str, words: str) -> dict[str, str]:
    """``view`` is the CSS class of the widget."""
    ours = f".jp-OutputArea-child:has(.{view}-stand-in)"
    is_live = f":has(~* .{view}:not(.jupyter-widgets-disconnected))"
    in_place = f"{ours}:not({is_live})"
    style = (
        f".{view}-stand-in{{display:none}}"
        f"{ours}{is_live},{in_place}+{_WIDGETS_OUTPUT},{in_place}~{_ADVICE}{{display:none}}"
        # Not at once, as a widget takes a moment to draw.
        f"{in_place} .{view}-stand-in{{display:block;animation:nbcancel-wait 1s}}"
        "@keyframes nbcancel-wait{from,to{visibility:hidden}}"
    )
    markup = f'<style>{style}</style><div class="{view}-stand-in">{words}</div>'
    return {"text/html": markup, "text/plain": ""}  # a console would print the words meanwhile


FOR_LINE = _output(
    "nbcancel-auto",
    "nbcancel: this cell had not ended when its output was last updated. "
    "If it is still running, the toolbar's Stop button (■) stops it.",
)
FOR_PANEL = _output(
    "nbcancel-panel", "nbcancel: this panel is not connected. Run %steps to show it again."
)
