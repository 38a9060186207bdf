from tests.harness.waiting import wait_until


def test_threads_and_their_threads_end_quietly_before_the_step_does(host):
    outcome = host.stop(
        """
        def parent():
            threading.Thread(target=spin, args=("grandchild",)).start()
            try:
                mark("child")
                threading.Event().wait()
            finally:
                time.sleep(0.1)
                mark("child-ended")
        def start_and_join():
            threading.Timer(600, print).start()
            thread = threading.Thread(target=parent)
            thread.start()
            thread.join()
        start_and_join()
        """,
        "child",
        "grandchild",
    )
    assert host.marked("child-ended", "grandchild-ended")
    assert "Exception in thread" not in outcome.text
    assert "left" not in outcome.notes
    host.run("assert not any(isinstance(t, threading.Timer) for t in threading.enumerate())")


def test_an_earlier_thread_lives_on_and_belongs_to_nobody(host):
    host.run(
        """
        def serve():
            wait_for("go")
            nbcancel.checkpoint()
            if nbcancel.context() is None:
                mark("served")
        threading.Thread(target=serve).start()
        """
    )
    host.stop("spin('cell')", "cell")
    host.mark("go")
    wait_until(lambda: host.marked("served"))


def test_an_earlier_thread_that_is_waited_for_is_stopped(host):
    host.run("earlier = threading.Thread(target=spin, args=('earlier',)); earlier.start()")
    host.run(
        """
        def mark_once_joining(main):
            joining = ("join", "_wait_for_tstate_lock")
            while sys._current_frames()[main].f_code.co_name not in joining:
                time.sleep(0.005)
            mark("joining")
        """
    )
    outcome = host.stop(
        """
        threading.Thread(target=mark_once_joining, args=(threading.get_ident(),)).start()
        earlier.join()
        """,
        "earlier",
        "joining",
    )
    assert host.marked("earlier-ended")
    assert "started earlier" in outcome.notes


def test_a_pool_of_an_earlier_step_loses_only_this_steps_tasks(host):
    host.run("pool = ThreadPoolExecutor(3); theirs = pool.submit(wait_for, 'go')")
    host.stop(
        """
        mine = [pool.submit(spin, f"task{i}") for i in range(10)]
        mark("submitted")
        concurrent.futures.wait(mine)
        """,
        "submitted",
        "task0",
        "task1",
    )
    assert host.marked("task0-ended", "task1-ended")
    host.run(
        """
        assert all(map(stopped, mine)) and not theirs.done()
        mark("go")
        assert theirs.result() is None and pool.submit(pow, 2, 3).result() == 8
        pool.shutdown()
        assert not any(marked(f"task{i}") for i in range(2, 10))
        del pool, mine, theirs
        """
    )


def test_multiprocessings_thread_pool_stays_usable(host):
    host.run("pool = multiprocessing.pool.ThreadPool(2)")
    host.stop("pool.map(spin, [f'task{i}' for i in range(20)], 1)", "task0", "task1")
    assert host.marked("task0-ended", "task1-ended")
    host.stop("list(pool.imap(spin, iter(lambda: 'endless', None)))", "endless")
    host.run("assert pool.map(abs, [-1, -2]) == [1, 2]; pool.close(); pool.join(); del pool")
    assert not host.marked("task2")


def test_a_blocked_thread_is_reported_and_gets_cancelled_when_it_wakes(host):
    outcome = host.stop(
        """
        ours, theirs = socket.socketpair()
        def download():
            try:
                threading.Timer(0.1, mark, ["blocked"]).start()
                ours.recv(1)
                mark("went-on")
            except nbcancel.Cancelled:
                mark("told")
        with ThreadPoolExecutor(1) as pool:
            pool.submit(download).result()
        """,
        "blocked",
    )
    assert "left behind" in outcome.notes
    assert "in " in outcome.notes and "download" in outcome.notes
    host.run("theirs.send(b'x'); wait_for('told'); ours.close(); theirs.close()")
    assert not host.marked("went-on")


def test_a_thread_that_swallows_the_cancel_ends_on_force(host):
    host.stop(
        """
        def stubborn():
            while True:
                try:
                    mark("stubborn")
                    while True:
                        time.sleep(0.002)
                except BaseException:
                    mark("swallowed")
        threading.Thread(target=stubborn, name="stubborn").start()
        spin("cell")
        """,
        "stubborn",
        then=lambda: wait_until(lambda: host.marked("swallowed")),
        force=True,
    )
    host.run("assert 'stubborn' not in [thread.name for thread in threading.enumerate()]")


def test_a_shield_holds_in_a_pool_task_and_for_what_is_started_in_one(host):
    def let_go():
        wait_until(lambda: host.marked("bare-ended"))
        host.mark("go")

    host.stop(
        """
        def save():
            with nbcancel.shield():
                mark("saving")
                helper = threading.Thread(target=lambda: (wait_for("go"), mark("helped")))
                helper.start()
                helper.join()
                mark("saved")
            mark("went-on")
        with ThreadPoolExecutor(2) as pool:
            concurrent.futures.wait([pool.submit(save), pool.submit(spin, "bare")])
        """,
        "saving",
        "bare",
        then=let_go,
    )
    assert host.marked("helped", "saved")
    assert not host.marked("went-on")


def test_clean_up_code_can_start_work_and_is_told_only_once(host):
    host.stop(
        """
        def save():
            time.sleep(0.2)
            subprocess.run("touch saved.mark", shell=True, check=True)
        with ThreadPoolExecutor(2) as pool:
            try:
                pool.submit(spin, "training").result()
            except KeyboardInterrupt:
                pool.submit(save).result()
                mark("finished")
        """,
        "training",
    )
    assert host.marked("training-ended", "saved", "finished")


def test_work_of_an_inner_block_that_has_ended_is_still_the_steps(host):
    host.stop(
        """
        with nbcancel.timeout(600):
            threading.Thread(target=spin, args=("timed",)).start()
        with nbcancel.shield():
            threading.Thread(target=spin, args=("shielded",)).start()
        spin("cell")
        """,
        "timed",
        "shielded",
        "cell",
    )
    assert host.marked("timed-ended", "shielded-ended")


def test_a_cancel_that_a_finalizer_eats_is_delivered_again(host):
    outcome = host.stop(
        """
        import weakref
        class Thing: pass
        thing = Thing()
        reference = weakref.ref(thing, lambda _: spin("finalizer"))
        del thing, Thing
        time.sleep(600)
        """,
        "finalizer",
    )
    assert "Exception ignored" not in outcome.text
