"""Generated cells leave the same objects, sharing included, wherever each of them runs."""

from hypothesis import given, settings
from hypothesis import strategies as st

SETUP = """
import numpy as np
class Thing:
    def __init__(self, part): self.part = part
class Stateful(Thing):
    def __getstate__(self): return (self.part,)
    def __setstate__(self, state): (self.part,) = state
def put(into, value):
    if isinstance(into, list): into.append(value)
    elif isinstance(into, dict): into[len(into)] = value
    elif isinstance(into, Thing): into.part = value
    elif isinstance(into, np.ndarray): into += 1
def inside(value):
    if isinstance(value, np.ndarray): return value[1:] if len(value) > 1 else value
    if isinstance(value, dict): value = list(value.values())
    if isinstance(value, list | tuple) and value: return value[-1]
    return value.part if isinstance(value, Thing) else 0
def swap():
    global a, b
    a, b = b, a
def picture():
    seen, arrays = {}, []
    def draw(value):
        if isinstance(value, int): return value
        if id(value) in seen: return f'#{seen[id(value)]}'
        seen[id(value)] = len(seen)
        if isinstance(value, np.ndarray):
            arrays.append(value)
            return value.tolist(), [np.shares_memory(value, other) for other in arrays]
        parts = [value.part] if isinstance(value, Thing) else value
        parts = parts.values() if isinstance(parts, dict) else parts
        return type(value).__name__, type(value) in (Thing, Stateful), list(map(draw, parts))
    return {name: draw(globals()[name]) for name in 'abcd' if name in globals()}
"""
START = "a = [1]; b = {0: a}; c = np.arange(4); d = Stateful(Thing(c))"
STATEMENTS = [
    "{x} = {y}",
    "{x} = [{y}, {z}]",
    "{x} = ({y}, 1)",
    "{x} = Thing({y})",
    "{x} = Stateful({y})",
    "{x} = np.arange(3)",
    "{x} = inside({y})",
    "put({x}, {y})",
    "put(inside({x}), {y})",
    "put({x}, 7)",
    "swap()",
    "del {x}",
]
names = st.sampled_from("abcd")
statements = st.builds(str.format, st.sampled_from(STATEMENTS), x=names, y=names, z=names)
cells = st.tuples(st.booleans(), st.lists(statements, min_size=1, max_size=4).map("\n".join))


def test_generated_cells(notebook):
    notebook.run(SETUP)

    def outcome(sequence, magic):
        notebook.run(START)
        errors = [notebook.attempt(magic * moves + code).ename for moves, code in sequence]
        return errors, notebook.value("picture()")

    @settings(max_examples=60)
    @given(st.lists(cells, min_size=1, max_size=4))
    def check(sequence):
        assert outcome(sequence, "%%step\n") == outcome(sequence, "")

    check()
