"""Messages are for people who have not read the manual, so they use none of the code's words."""

import ast
import re
from pathlib import Path

import nbcancel

PRIVATE_WORDS = re.compile(
    r"(?i)\b(resident|runtime|host cop|carr(y|ie)|stands\b|copy of the (kernel|process)"
    r"|keeps its own|snapshot|archive|rollback|variables (are )?rolled|abandon|fork|supervisor"
    r"|(?-i:context)|lease|relay|arrival|salvage|interpreter|pickl|GIL\b|deep reset\b)"
)
#: Documented names, and the one way to name the GIL, which follows what it means.
ALLOWED = re.compile(r"NbCancel\.snapshot|[.<]salvaged|maxtasksperchild context|\(holds the GIL\)")
#: Functions whose arguments go only to the debug log.
LOGGERS = {"debug", "give_up"}
#: Lists of identifiers, and programs.
IS_CODE = re.compile(r"^[\w ]*_[\w ]*$|(^|\n|; )(import|from \S+ import) |os\._exit|^user library")


def messages(node):
    """The strings of more than one word below it, with their lines, but for docstrings and logs."""
    match node:
        case ast.Expr(ast.Constant()):
            return
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name)) if name in LOGGERS:
            return
        case ast.Constant(str(text)) if " " in text and not IS_CODE.search(text):
            yield node.lineno, text
    for child in ast.iter_child_nodes(node):
        yield from messages(child)


def offending(source):
    found = messages(ast.parse(source))
    return [(line, text) for line, text in found if PRIVATE_WORDS.search(ALLOWED.sub("", text))]


def test_the_search_finds_messages_and_nothing_else():
    source = '"""The snapshot."""\ndebug("no snapshot")\nnote(f"{name} is a resident")'
    assert offending(source) == [(3, " is a resident")]


def test_no_message_uses_a_private_word():
    package = Path(nbcancel.__file__).parent
    found = [
        f"{path.relative_to(package)}:{line}: {text}"
        for path in sorted(package.rglob("*.py"))
        for line, text in offending(path.read_text(encoding="utf-8"))
    ]
    assert not found, "\n".join(found)
