"""Libraries with native threads: the evidence decides between a rollback and a restart."""

import shutil
import subprocess

import pytest

from tests.harness.recoveries import needs, recover
from tests.harness.stuck import START_A_THREAD

USES = {
    "numba": "doubled(np.ones(10**5)).sum()",
    "tokenizers": "len(words.encode_batch(['a'] * 500))",
    "cv2": "cv2.setNumThreads(3), cv2.GaussianBlur(np.ones((999, 999), 'u1'), (9, 9), 2).sum()",
    "pyarrow": "pq.read_table('table').num_rows",
    "scipy": "scipy.fft.fft2(np.ones((300, 300)), workers=2).real.sum()",
    "sklearn": "KMeans(2, n_init=1).fit(np.eye(400) @ np.eye(400)).labels_.shape",
    "joblib": "joblib.Parallel(2)(joblib.delayed(abs)(-n) for n in range(3))",
}
LIBRARIES = """
import os; os.environ.update(NUMBA_THREADING_LAYER='omp', TOKENIZERS_PARALLELISM='true')
import cv2, joblib, numba, numpy as np, pyarrow as pa, pyarrow.parquet as pq, scipy.fft, tokenizers
from sklearn.cluster import KMeans
doubled = numba.njit(parallel=True)(lambda a: a * 2)
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({'a': 0}, 'a'))
pq.write_table(pa.table({'a': [1]}), 'table'); rows = (n for n in range(9))
"""


@needs("cv2", "numba", "pyarrow", "sklearn", "tokenizers")
def test_threaded_libraries_give_the_same_results_after_rollbacks(start_kernel):
    kernel = start_kernel(load=False)
    kernel.run(f"{START_A_THREAD}%load_ext nbcancel")  # numba minds who the kernel's parent is
    use = f"[{', '.join(f'({each})' for each in USES.values())}]"
    kernel.run(f"{LIBRARIES}before = {use}")
    for way, during in (("force", "pass"), ("crash", use)):
        after = recover(kernel, way, during)
        assert "was restarted" not in after.report
        assert kernel.run(f"assert {use} == before; next(rows);").text == ""
    log = (kernel.folder / "kernel.log").read_text()
    assert [line for line in log.splitlines() if "pipe" in line or "fork" in line] == []


GRPC = """
import grpc, threading; from concurrent.futures import ThreadPoolExecutor
def talk():
    def stream(request, context):
        yield request
        threading.Event().wait(600)
    server = grpc.server(ThreadPoolExecutor())
    handlers = {'m': grpc.unary_stream_rpc_method_handler(stream)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler('s', handlers)])
    port = server.add_insecure_port('127.0.0.1:0'); server.start()
    channel = grpc.insecure_channel(f'127.0.0.1:{port}', [('grpc.enable_http_proxy', 0)])
    return server, channel, channel.unary_stream('/s/m')(b'7')
server, channel, call = talk(); next(call)
threading.Thread(target=lambda: next(call), daemon=True).start()
"""


@needs("grpc")
def test_grpc_is_not_disturbed_by_snapshots_and_works_after_a_crash(kernel):
    kernel.run(GRPC)
    assert [kernel.run("assert call.is_active()").text for _ in range(3)] == [""] * 3
    after = recover(kernel, "crash")
    assert ("uses gRPC" in after.report, bool(after.says_of("channel"))) == (True, True)
    assert kernel.value("next((again := talk())[2])") == b"7"


# A pool of one thread, which knows nothing of forks unless it is built with TIDY.
POOL = """
#include <pthread.h>
#include <semaphore.h>
static sem_t asked, answered; static pthread_t thread; static int running, value;
static void *serve(void *_) {
    while (!sem_wait(&asked) && running) value *= 2, sem_post(&answered);
    return 0;
}
static void stop(void) { if (running) running = 0, sem_post(&asked), pthread_join(thread, 0); }
int twice(int n) {
    if (!running) {
        running = 1, sem_init(&asked, 0, 0), sem_init(&answered, 0, 0);
        pthread_create(&thread, 0, serve, 0);
#ifdef TIDY
        pthread_atfork(stop, 0, 0);
#endif
    }
    value = n, sem_post(&asked);
    while (sem_wait(&answered));
    return value;
}
"""
USE_POOL = """
import ctypes
def twice(n): return ctypes.CDLL('./libpool.so').twice(n)
twice(1); pool = ctypes.CDLL('./libpool.so')
"""
GENERATOR = "rows = (n for n in range(9))"


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
class TestALibraryThatIsNotKnown:
    def build(self, kernel, *options):
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-pthread", "-o", "libpool.so", *options]
        subprocess.run(command, input=POOL, text=True, cwd=kernel.folder, check=True)

    def test_it_restarts_if_that_loses_nothing_else(self, kernel):
        self.build(kernel)
        kernel.run(USE_POOL)
        after = recover(kernel, "force")
        assert "libpool.so might hang" in after.warning
        assert after.warned_of("pool") == after.says_of("pool") != ""
        assert kernel.value("twice(2)") == 4

    def test_it_rolls_back_if_that_loses_less_but_not_again_after_a_hang(self, kernel):
        self.build(kernel)
        kernel.run(USE_POOL + GENERATOR)
        for _ in range(2):
            assert "may now hang" in recover(kernel, "force").says_of("pool")
        assert kernel.value("next(rows)") == 0
        kernel.run("%config NbCancel.grace = 0")
        hung = kernel.attempt("%%timeout 1\ntwice(2)")
        assert "left libpool.so without its threads" in hung.stdout
        assert kernel.value("twice(2)") == 4

    def test_it_is_trusted_if_it_ends_its_threads_for_a_fork(self, kernel):
        self.build(kernel, "-DTIDY")
        kernel.run(USE_POOL)
        report = recover(kernel, "crash").report
        assert ("was restarted" in report, "Not kept" in report) == (False, False)
        assert kernel.value("pool.twice(2)") == 4
