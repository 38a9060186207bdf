"""What test_tensorflow.py runs, each function in turn, in a kernel that has TensorFlow."""

import contextlib
import gc
import io
import tempfile
import threading
import time

import keras
import numpy as np
import pytest
import tensorflow as tf

import nbcancel
from nbcancel.cancel.delivery.interrupts import top_frame
from tests.adapters.ways import WAYS, Work, cancel, cancel_and_wait, in_background, on_this_thread
from tests.harness.waiting import wait_until

v1 = tf.compat.v1
FOR_EVER = tf.constant(2_000_000_000)
BOTH_THREADS = [on_this_thread, in_background]

weights = tf.Variable(3.0)


@tf.function
def train(steps):
    x = tf.eye(8)
    for _ in tf.range(steps):
        x = x @ x
    return x[0, 0] * weights


train(tf.constant(1))


def run(case):
    """Garbage waits for the case's end, as freeing a busy iterator blocks a thread for seconds.

    That thread would seem stuck before it had come to its call.
    """
    gc.disable()
    try:
        case(nbcancel.get_session())
    finally:
        gc.enable()
        gc.collect()


def stalling_data():
    return tf.data.Dataset.range(2**62).filter(lambda x: x < 2)


def is_in_an_op():
    return top_frame(threading.main_thread().ident).f_code.co_name == "execute"


def a_function_stops_and_clean_up_code_can_run_it(session):
    results = []
    for way in WAYS:
        cancel(
            way, session, lambda: train(FOR_EVER), lambda: results.append(train(FOR_EVER // 10**5))
        )
    assert list(map(float, results)) == [3.0] * len(WAYS)


def a_concrete_function_is_cancelable_outside_any_step(session):
    manager = nbcancel.CancellationManager()
    cancelable = manager.get_cancelable_function(train.get_concrete_function(FOR_EVER))
    assert float(cancelable(tf.constant(2))) == 3.0
    work = Work(lambda: cancelable(FOR_EVER))

    def call():
        with contextlib.suppress(nbcancel.Cancelled):
            work()

    with nbcancel.Adapter.unowned():
        thread = threading.Thread(target=call)
        thread.start()
    work.wait_until_stuck()
    manager.start_cancel()
    thread.join()
    work.check()


def a_timeout_stops_a_function(session):
    with pytest.raises(nbcancel.DeadlineExceeded), nbcancel.timeout(0.1):
        train(FOR_EVER)
    assert float(train(tf.constant(1))) == 3.0


def an_eager_dequeue_is_stopped_twice(session):
    queue = tf.queue.FIFOQueue(1, tf.int32)
    for way in BOTH_THREADS:
        cancel(way, session, queue.dequeue)
    queue.enqueue(37)
    cancel(in_background, session, lambda: queue.enqueue(38))
    assert (int(queue.dequeue()), int(queue.size())) == (37, 0)


def a_cancelled_iterator_never_looks_exhausted(session):
    in_function = tf.function(lambda iterator: iterator.get_next_as_optional().has_value())
    reads = [next, lambda iterator: iterator.get_next_as_optional(), in_function]
    for dataset in (stalling_data(), stalling_data().map(tf.abs, 2).prefetch(2)):
        for read in reads:
            iterator = iter(dataset)
            read(iterator), read(iterator)
            cancel(on_this_thread, session, lambda: read(iterator), is_stuck=is_in_an_op)  # noqa: B023
            for again in reads:
                with pytest.raises(tf.errors.CancelledError, match="make a new one"):
                    again(iterator)
        assert int(next(iter(dataset))) == 0


def a_cancelled_iterator_can_be_restored(session):
    iterator = iter(stalling_data())
    checkpoint = tf.train.Checkpoint(iterator=iterator)
    with tempfile.TemporaryDirectory() as folder:
        next(iterator)
        path = checkpoint.save(folder + "/saved")
        cancel(in_background, session, lambda: list(iterator))
        checkpoint.restore(path)
    assert int(next(iterator)) == 1


def whole_dataset_operations_stop(session):
    cancel(in_background, session, lambda: stalling_data().reduce(0, lambda total, _: total + 1))
    cancel(in_background, session, lambda: stalling_data().batch(3).get_single_element())


def a_python_generator_behind_an_iterator_stops(session):
    running = threading.Event()

    def numbers():
        yield 1
        running.set()
        threading.Event().wait()

    dataset = tf.data.Dataset.from_generator(numbers, output_signature=tf.TensorSpec([], tf.int32))
    for way in BOTH_THREADS:
        iterator = iter(dataset)
        try:
            cancel(way, session, lambda: list(iterator), is_stuck=running.is_set)  # noqa: B023
        finally:
            running.clear()
        with pytest.raises(tf.errors.CancelledError):
            next(iterator)


def an_endless_python_function_in_a_graph_stops(session):
    running = threading.Event()

    def spin():
        running.set()
        while True:
            time.sleep(0.1)

    function = tf.function(lambda: tf.numpy_function(spin, [], tf.int32))
    work = Work(function.get_concrete_function())
    step = session.submit(work)
    wait_until(running.is_set)
    cancel_and_wait(step)
    work.check()


def keras_fit_stops_and_the_model_can_be_saved_and_trained(session):
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    data = stalling_data().map(lambda x: (tf.ones([1, 1]), tf.ones([1, 1])))
    with tempfile.TemporaryDirectory() as folder:
        path = folder + "/model.keras"
        cancel(
            on_this_thread,
            session,
            lambda: model.fit(data, steps_per_epoch=5, verbose=0),
            lambda: model.save(path),
            lambda: model.optimizer.iterations.numpy() == 2,
        )
        saved = keras.models.load_model(path)
    np.testing.assert_array_equal(saved.get_weights()[0], model.get_weights()[0])
    model.fit(data, steps_per_epoch=2, verbose=0)
    assert model.optimizer.iterations.numpy() == 4


def keras_does_not_swallow_a_cancel_while_it_converts_its_logs(session):
    class Loss:
        def __float__(self):
            nbcancel.context().start_cancel()
            while True:
                time.sleep(0.001)

    def end_an_epoch():
        keras.callbacks.CallbackList([]).on_epoch_end(0, {"loss": Loss()})
        went_on.append(True)

    went_on = []
    for run_step in (session.run, lambda fn: session.submit(fn).result()):
        with pytest.raises(nbcancel.StepCancelled):
            run_step(end_an_epoch)
    assert not went_on


def other_steps_and_shielded_calls_go_on(session):
    queue = tf.queue.FIFOQueue(2, tf.int32)
    taken = []

    def shielded():
        with nbcancel.shield():
            taken.append(int(queue.dequeue()))

    works = [Work(shielded), Work(lambda: taken.append(int(queue.dequeue())))]
    steps = [session.submit(work) for work in works]
    for work in works:
        work.wait_until_stuck()
    steps[0].cancel()
    cancel(in_background, session, queue.dequeue)
    wait_until(lambda: steps[0].notes)
    queue.enqueue_many([[1, 2]])
    cancel_and_wait(steps[0])
    steps[1].result()
    assert sorted(taken) == [1, 2]


def what_cannot_stop_is_explained(session):
    release = threading.Lock()
    release.acquire()
    stuck = tf.function(lambda: tf.py_function(lambda: release.acquire(), [], tf.bool))
    work = Work(stuck.get_concrete_function())
    step = session.submit(work)
    work.wait_until_stuck()
    step.cancel()
    wait_until(lambda: any("TensorFlow has not stopped" in note for note in step.notes))
    release.release()
    wait_until(lambda: len(work.seen) == 2)


def uncancelled_errors_and_gradients_are_as_usual(session):
    with pytest.raises(tf.errors.InvalidArgumentError, match="mine"):
        tf.function(lambda x: tf.debugging.check_numerics(x, "mine"))(tf.constant(np.nan))

    def catch_inner_error():
        with pytest.raises(tf.errors.InvalidArgumentError):
            tf.function(lambda: tf.debugging.check_numerics(np.nan, "inner"))()
        return 5

    assert (
        float(
            tf.function(
                lambda: train(tf.reshape(tf.py_function(catch_inner_error, [], tf.int32), []))
            )()
        )
        == 3
    )
    pairs = tf.data.Dataset.from_tensor_slices({"a": [1, 2], "b": tf.ragged.constant([[1], []])})
    assert [int(pair["a"]) for pair in pairs] == [1, 2]
    with tf.GradientTape() as tape:
        loss = train(tf.constant(1)) * weights
    assert float(tape.gradient(loss, weights)) == 6.0


def a_checkpoint_in_a_traced_function_runs_at_trace_time_only(session):
    traced = tf.function(lambda: nbcancel.checkpoint() or tf.constant(1))
    with contextlib.redirect_stdout(io.StringIO()) as warnings:
        traced()
    assert not warnings.getvalue()
    manager = nbcancel.CancellationManager()
    manager.start_cancel()
    with manager:
        assert int(traced()) == 1


def a_v1_dequeue_is_stopped_twice_and_leaves_no_trace(session):
    with tf.Graph().as_default() as graph, v1.Session() as sess:
        queue = v1.FIFOQueue(10, tf.int32)
        take, put, variable = queue.dequeue(), queue.enqueue(37), v1.Variable(5)
        sess.run(variable.initializer)
        graph.finalize()
        before = v1.train.export_meta_graph()
        for way in WAYS:
            cancel(way, session, lambda: sess.run(take), lambda: sess.run(variable))
        cancel(in_background, session, sess.make_callable(take))
        sess.run(put)
        assert sess.run([take, variable]) == [37, 5]
        assert v1.train.export_meta_graph() == before
        assert "nbcancel" not in str(sess.graph_def)


def a_v1_loop_stops_though_it_fills_the_thread_pool(session):
    config = v1.ConfigProto(inter_op_parallelism_threads=1, use_per_session_threads=True)
    with tf.Graph().as_default(), v1.Session(config=config) as sess:
        end = v1.placeholder(tf.int64, [])
        (loop,) = tf.while_loop(lambda i: i < end, lambda i: [i + 1], [tf.constant(0, tf.int64)])
        assert sess.run(loop, {end: 3}) == 3
        cancel(in_background, session, lambda: sess.run(loop, {end: 2**62}))
        assert sess.run(loop + 1, {end: 3}) == 4


def one_v1_run_is_cancelled_and_its_twin_goes_on(session):
    with tf.Graph().as_default(), v1.Session() as sess:
        queue = v1.FIFOQueue(10, tf.int32)
        take, put = queue.dequeue(), queue.enqueue(37)
        work = Work(lambda: sess.run(take))
        twin = session.submit(work)
        work.wait_until_stuck()
        cancel(in_background, session, lambda: sess.run(take))
        sess.run(put)
        twin.result()
        assert work.seen == [37]


def v1_timeouts_partial_runs_callables_and_traces_work_as_before(session):
    with tf.Graph().as_default(), v1.Session() as sess:
        take = v1.FIFOQueue(10, tf.int32).dequeue()
        a, b = v1.placeholder(tf.int32), v1.placeholder(tf.int32)
        double, total = a * 2, a + b
        for _ in range(2):
            with pytest.raises(tf.errors.DeadlineExceededError):
                sess.run(take, options=v1.RunOptions(timeout_in_ms=20))
        handle = sess.partial_run_setup([double, total], [a, b])
        assert sess.partial_run(handle, double, {a: 2}) == 4
        cancel(in_background, session, lambda: sess.run(take))
        assert sess.partial_run(handle, total, {b: 3}) == 5
        assert sess.make_callable(total, [a, b])(1, 2) == 3
        assert sess.run([a, double, double.op], {a: 1}) == [1, 2, None]
        with pytest.raises(tf.errors.InvalidArgumentError, match="feed a value"):
            sess.run(double)
        dead, _ = tf.raw_ops.Switch(data=a, pred=True)
        assert sess.run(tf.identity(dead).op, {a: 1}) is None
        metadata = v1.RunMetadata()
        options = v1.RunOptions(trace_level=v1.RunOptions.FULL_TRACE, output_partition_graphs=True)
        assert sess.run(double, {a: 1}, options, metadata) == 2
        assert metadata.partition_graphs
        assert "nbcancel" not in str(metadata.partition_graphs)
    with pytest.raises(RuntimeError, match="closed Session"):
        sess.run(double, {a: 1})


def v1_runs_survive_many_failures_and_cancels_on_several_threads(session):
    with tf.Graph().as_default(), v1.Session() as sess:
        take = v1.FIFOQueue(1, tf.int32).dequeue()
        x = v1.placeholder(tf.float32)
        checked = tf.debugging.check_numerics(x, "mine")

        def alternate():
            for _ in range(300):
                with pytest.raises(tf.errors.InvalidArgumentError, match="mine"):
                    sess.run(checked, {x: np.nan})
                assert sess.run(checked, {x: 1}) == 1

        others = [session.submit(alternate) for _ in range(3)]
        for _ in range(5):
            cancel(in_background, session, lambda: sess.run(take))
        for step in others:
            step.result()


def a_cancelled_v1_iterator_raises_until_it_is_initialized(session):
    with tf.Graph().as_default(), v1.Session() as sess:
        iterator = v1.data.make_initializable_iterator(stalling_data())
        element = iterator.get_next() + 1
        sess.run(iterator.initializer)
        assert [sess.run(element), sess.run(element)] == [1, 2]
        cancel(in_background, session, lambda: sess.run(element))
        with pytest.raises(tf.errors.CancelledError, match="initialize"):
            sess.run(element)
        sess.run(iterator.initializer)
        assert sess.run(element) == 1


def saved_models_hold_nothing_of_ours(session):
    module = tf.Module()
    module.weights, module.train = weights, train
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(module, folder)
        loaded = tf.saved_model.load(folder)
        with open(folder + "/saved_model.pb", "rb") as file:
            assert b"nbcancel" not in file.read()
    assert float(loaded.train(tf.constant(1))) == 3.0
    cancel(in_background, session, lambda: loaded.train(FOR_EVER))
