from tests.harness.waiting import wait_until


def test_tasks_end_and_their_clean_up_is_not_cut_short(host):
    outcome = host.stop(
        """
        async def supervise():
            async with asyncio.TaskGroup() as group:
                group.create_task(tick("grouped"))
        async def main():
            loose = [asyncio.create_task(tick("loose")), asyncio.create_task(supervise())]
            timed = asyncio.create_task(asyncio.wait_for(tick("timed"), 600))
            napping = asyncio.create_task(asyncio.sleep(600))
            napping.add_done_callback(lambda _: mark("nap-ended"))
            await asyncio.gather(tick("gathered"), tick("too"), return_exceptions=True)
        await main()
        """,
        *("loose", "grouped", "timed", "gathered", "too"),
    )
    assert host.marked("loose-ended", "gathered-ended", "too-ended", "nap-ended")
    if host.keeps_its_loop:  # `asyncio.run` itself cancels a supervised task twice
        assert host.marked("grouped-ended", "timed-ended")
    assert "left" not in outcome.notes


def test_to_thread_ends(host):
    host.stop(
        "await asyncio.gather(asyncio.to_thread(spin, 'a'), asyncio.to_thread(spin, 'b'))", "a", "b"
    )
    assert host.marked("a-ended", "b-ended")


def test_a_task_that_hogs_the_loop_ends(host):
    host.stop(
        """
        async def hog():
            try:
                spin("hog")
            finally:
                time.sleep(0.1)  # long enough to be taken for a hog a second time
                mark("cleaned-up")
        await asyncio.wait([asyncio.create_task(hog()), asyncio.create_task(asyncio.sleep(600))])
        """,
        "hog",
    )
    assert host.marked("hog-ended", "cleaned-up")
    host.run("await asyncio.sleep(0)")


def test_a_loop_on_a_thread_of_the_step_ends(host):
    outcome = host.stop(
        """
        threading.Thread(target=lambda: asyncio.run(tick("threaded"))).start()
        spin("cell")
        """,
        "threaded",
    )
    assert host.marked("threaded-ended")
    assert "left" not in outcome.notes


def test_a_task_on_an_earlier_steps_loop_ends_and_the_loop_lives_on(host):
    host.run(
        """
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, daemon=True).start()
        """
    )
    host.stop("asyncio.run_coroutine_threadsafe(tick('sent'), loop); spin('cell')", "sent", "cell")
    assert host.marked("sent-ended")
    host.run(
        """
        assert asyncio.run_coroutine_threadsafe(asyncio.sleep(0, 7), loop).result() == 7
        loop.call_soon_threadsafe(loop.stop)
        """
    )


def test_an_earlier_cells_task_lives_on(notebook):
    notebook.run("earlier = asyncio.create_task(tick('earlier'))")
    notebook.stop("await tick('cell')", "earlier", "cell")
    notebook.run("assert not earlier.done(); earlier.cancel()")


def test_the_task_of_a_plain_cell_never_starts(notebook):
    notebook.stop("task = asyncio.ensure_future(tick('task')); spin('cell')", "cell")
    notebook.run("await asyncio.wait([task]); assert task.cancelled() and not marked('task')")


def test_a_task_that_swallows_the_cancel_ends_on_force(notebook):
    notebook.stop(
        """
        async def stubborn():
            while True:
                try:
                    mark("stubborn")
                    await asyncio.sleep(600)
                except BaseException:
                    mark("swallowed")
        task = asyncio.create_task(stubborn())
        await asyncio.sleep(600)
        """,
        "stubborn",
        then=lambda: wait_until(lambda: notebook.marked("swallowed")),
        force=True,
    )
    notebook.run("assert task.cancelled() and sys.gettrace() is None")


def test_tasks_that_take_turns_in_shields_finish_them_and_end(notebook):
    notebook.stop(
        """
        torn = 0
        async def saver(name, seconds):
            global torn
            while True:
                with nbcancel.shield():
                    torn += 1
                    mark(name)
                    await asyncio.sleep(seconds)
                    torn -= 1
        await asyncio.gather(saver("a", 0.07), saver("b", 0.11))
        """,
        "a",
        "b",
    )
    notebook.run("assert torn == 0")
