"""What cannot be kept is named, and nothing is mixed with it."""

import pytest

from tests.variables.state.ways import deep_reset, restart_from_a_thread, write_files

USE_SITE = "import os, sys; sys.path.append(os.path.abspath('site-packages'))"


def test_a_value_in_a_module_that_cannot_be_pickled_is_named_once(kernel):
    write_files(kernel.folder, {"mine.py": "ROWS = (n for n in range(3))"})
    kernel.run("import mine; next(mine.ROWS)")
    assert "the notebook's mine.ROWS" in kernel.run("%%step\nmine").stderr
    assert kernel.run("%%step\nnext(mine.ROWS)").stderr == ""
    assert kernel.value("next(mine.ROWS)") == 1
    assert "mine.ROWS (was <generator" in deep_reset(kernel).stderr


def test_a_connection_that_a_step_opens_in_a_module_stays_there_and_is_reused(kernel):
    source = "import sqlite3\n_db = None\ndef db():\n    global _db\n"
    write_files(
        kernel.folder, {"mine.py": source + "    return _db or (_db := sqlite3.connect(''))"}
    )
    kernel.run("import mine")
    made = kernel.run("%%step\nmine.db().execute('create table t as select 7').close()")
    assert "mine._db stays in the worker" in made.stderr
    assert kernel.run("%%step\nmine.db().execute('select * from t').fetchall()").result == "[(7,)]"
    assert kernel.value("mine.db().execute('select 1').fetchall()") == [(1,)]


def test_a_change_that_may_not_be_a_setting_is_named_with_both_values(kernel):
    source = "_on = False\ndef enable():\n    global _on\n    print('native')\n    _on = True"
    write_files(kernel.folder, {"site-packages/vendor.py": source})
    kernel.run(f"{USE_SITE}\nimport vendor; vendor.enable()")
    assert "vendor._on (was True, now False)" in kernel.run("%%step\nvendor").stderr
    assert "vendor._on (was True, now False)" in deep_reset(kernel).stderr


def test_a_colour_map_and_a_font_that_a_cell_registered_are_named(kernel):
    pytest.importorskip("matplotlib")
    kernel.run(
        "import matplotlib as mpl; from matplotlib import font_manager\n"
        "mpl.colormaps.register(mpl.colormaps['gray'], name='mine')\n"
        "font_manager.fontManager.addfont(font_manager.findfont('DejaVu Sans'))"
    )
    report = deep_reset(kernel).stderr
    assert "matplotlib.colormaps.register (registered a colour map" in report
    assert "fontManager.addfont (added a font" in report


def test_what_was_set_before_the_extension_was_loaded_counts(start_kernel):
    kernel = start_kernel(load=False)
    vendor = "_n = 1\ndef set_n(n):\n    global _n\n    _n = n"
    write_files(
        kernel.folder, {"site-packages/vendor.py": vendor, "mine.py": "def f(): return N\nN = 1"}
    )
    kernel.run(f"{USE_SITE}\nimport mine, vendor; vendor.set_n(2); mine.N = 3; os.extra = 4")
    write_files(kernel.folder, {"mine.py": "def f(): return 'edited'"})
    kernel.run("%load_ext nbcancel")
    assert kernel.run("%%step\nvendor._n, mine.f(), os.extra").result == "(2, 3, 4)"
    deep_reset(kernel)
    assert kernel.value("vendor._n, mine.f(), os.extra") == (2, 3, 4)


def test_a_package_that_changed_on_disk_is_not_mixed_with_its_old_self(kernel):
    files = {
        "site-packages/vendor.py": "__version__ = '1'",
        "site-packages/user.py": "import vendor",
    }
    write_files(kernel.folder, files)
    kernel.run(f"{USE_SITE}\nimport vendor, user, numpy")
    (kernel.folder / "site-packages/vendor.py").unlink()
    write_files(kernel.folder, {"site-packages/vendor.py": "__version__ = '2.0'"})
    for use in ("vendor.__version__", "user"):
        assert "vendor (was 1) changed on disk" in kernel.attempt(f"%%step\n{use}").evalue
    assert kernel.run("%%step\nnumpy.ones(1).size").result == "1"
    assert "version that is on disk: vendor (was 1)" in deep_reset(kernel).stderr
    assert kernel.run("%%step\nvendor.__version__").result == "'2.0'"


def test_an_array_that_would_load_as_another_is_refused_by_a_step_and_kept_by_a_restart(kernel):
    pytest.importorskip("jax")
    kernel.run(
        "import jax\njax.config.update('jax_enable_x64', True); ids = jax.numpy.array([2**40])"
    )
    kernel.run("jax.config.update('jax_enable_x64', False)")
    cause = "an array of int64[1] would load as int32[1]"
    assert cause in kernel.attempt("%%step\nids").evalue
    restart_from_a_thread(kernel)
    assert kernel.value("ids.dtype.name, ids.tolist()") == ("int64", [2**40])


def test_restoring_settings_starts_no_runtime(kernel):
    for module in ("jax", "polars", "tensorflow"):
        pytest.importorskip(module)
    kernel.run(
        "import jax, keras, nbcancel, polars as pl\njax.config.update('jax_enable_x64', True)\n"
        "keras.utils.set_random_seed(1); keras.random.normal([1]); pl.set_random_seed(0)\n"
        "keras.mixed_precision.set_global_policy('mixed_float16'); pl.Config(tbl_rows=2)"
    )
    assert "polars.set_random_seed (seeded, now unseeded" in deep_reset(kernel).stderr
    assert kernel.value(
        "jax.config.jax_enable_x64, keras.config.dtype_policy().name, pl.__name__, "
        "nbcancel.get_session().devices[0].runtimes"
    ) == (True, "mixed_float16", "polars", ())
    a_models_dropout_goes_on_in_a_step(kernel)


def a_models_dropout_goes_on_in_a_step(kernel):
    """It is no test of its own, as TensorFlow takes long to import."""
    kernel.run(
        "import keras, numpy as np; from keras.layers import Dropout\n"
        "def made(): return keras.Sequential([keras.Input([50]), Dropout(0.5, seed=1)])\n"
        "def draw(net): return net(np.ones((1, 50)), training=True).numpy().tolist()\n"
        "other = made(); first, second = draw(other), draw(other); del other\n"
        "model = made(); draw(model)"
    )
    assert kernel.run("%%step\ndraw(model) == second != first").result == "True"


def test_autoreload_goes_on_after_a_restart(kernel):
    write_files(kernel.folder, {"mine.py": "def f(): return 1"})
    kernel.run("%load_ext autoreload\n%autoreload 2\nimport mine")
    deep_reset(kernel)
    write_files(kernel.folder, {"mine.py": "def f(): return 200"})
    assert kernel.value("mine.f()") == 200


def test_a_module_that_a_step_imports_first_comes_back_with_its_state(kernel):
    write_files(kernel.folder, {"mine.py": "N, SEEN = 1, []"})
    kernel.run("%%step\nfrom mine import SEEN\nimport mine\nmine.N = 2; SEEN.append(1)")
    assert kernel.value("mine.N, mine.SEEN is SEEN, SEEN") == (2, True, [1])


def test_a_worker_drops_what_the_notebook_has_undone(kernel):
    kernel.run("import logging, math; floor = math.floor; math.floor = str; math.extra = 1")
    kernel.run("logging.getLogger('mine').setLevel(5)")
    read = "%%step\nmath.floor(1.5), hasattr(math, 'extra'), logging.getLogger('mine').level"
    assert kernel.run(read).result == "('1.5', True, 5)"
    kernel.run("math.floor = floor; del math.extra; logging.getLogger('mine').setLevel(0)")
    assert kernel.run(read).result == "(1, False, 0)"


def test_calls_keep_their_own_changes_until_the_notebook_makes_one(kernel):
    source = "SEEN, N = [], 1\ndef work():\n    SEEN.append(N)\n    return SEEN"
    write_files(kernel.folder, {"mine.py": source})
    kernel.run("import mine, nbcancel; session = nbcancel.get_session()")
    call = "session.run(mine.work, device='cpu')"
    assert [kernel.value(call), kernel.value(call)] == [[1], [1, 1]]
    kernel.run("mine.N = 2")
    assert kernel.value(call) == [1, 1, 2]
    kernel.run("mine.SEEN.append(0)")
    assert kernel.value(call) == [0, 2]
    assert kernel.run("%%step\nmine.SEEN").result == "[0]"


def test_what_a_librarys_plug_ins_register_is_left_to_each_process(kernel):
    kernel.run(
        "import PIL.Image; PIL.Image.new('L', (2, 1)).save('a.tiff')\n"
        "PIL.Image.MAX_IMAGE_PIXELS = 7"
    )
    cell = kernel.run("%%step\nPIL.Image.open('a.tiff').size, PIL.Image.MAX_IMAGE_PIXELS")
    assert (cell.result, "worker does not get" in cell.stderr) == ("((2, 1), 7)", False)


def test_an_import_shows_no_frame_of_ours(start_kernel):
    stock, ours = start_kernel(load=False), start_kernel()
    warns = "import warnings; warnings.warn('old', DeprecationWarning, stacklevel=2)\n1 / 0"
    write_files(ours.folder, {"mine.py": warns})
    code = (
        "import traceback\ntry: import mine\n"
        "except Exception as e: print([f.name for f in traceback.extract_tb(e.__traceback__)])"
    )
    cells = [kernel.run(code) for kernel in (stock, ours)]
    assert cells[0].stdout == cells[1].stdout
    assert all("DeprecationWarning: old" in cell.stderr for cell in cells)
