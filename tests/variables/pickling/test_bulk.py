"""Large plain containers take a shorter way, and behave as small ones do."""

import pytest

ROWS = "rows = [[n, 'a', bytearray(1)] for n in range(20_000)]; first, kept = rows[0], rows[7]"


@pytest.mark.parametrize("extra", ["", "rows.append([len])"])
def test_changes_and_identities_come_back(notebook, extra):
    notebook.run(f"{ROWS}\n{extra}")
    notebook.run("%%step\nsame = rows[0] is first")
    notebook.run("%%step\nrows[7].append(1); first.pop(); rows[8][2][0] = 5")
    notebook.run("%%step\nninth = rows[9]")
    assert notebook.value("same, kept[3], rows[0], rows[8][2][0], ninth is rows[9]") == (
        (True, 1, [0, "a"], 5, True)
    )


def test_a_resident_stays_linked_to_them(notebook):
    notebook.run(ROWS)
    notebook.run("%%step\neach = (row for row in rows)")
    notebook.run("%%step\nnext(each).append(1)")
    assert notebook.value("first[3]") == 1


def test_an_item_is_sent_though_a_name_for_it_is_only_bound(notebook):
    notebook.run(ROWS)
    assert notebook.run("%%step\nkept = None\nrows[7][0]").result == "7"
