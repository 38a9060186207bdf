"""References that IPython keeps out of the user's sight."""


def test_reset_releases_what_only_hidden_references_keep_alive(kernel):
    kernel.run("import weakref\nclass Big: pass\nrefs = []\nkept = Big()")
    kernel.run("def make():\n    big = Big(); refs.append(weakref.ref(big)); return big")
    kernel.run("make()")
    kernel.attempt("def fail(big): 1 / 0\nfail(make())")
    assert kernel.value("[ref() is None for ref in refs]") == [False, False]
    kernel.run("%reset_devices")
    assert kernel.value("[ref() is None for ref in refs], type(kept).__name__") == (
        [True] * 2,
        "Big",
    )
