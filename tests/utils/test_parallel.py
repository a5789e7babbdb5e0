import subprocess
import sys

import psutil

SCRIPT = """
import os, time
from hyperdn_lib.utils.parallel import run_in_parallel

def report_and_sleep():
    os.write(1, b"%d " % os.getpid() + os.linesep.encode())  # a single write, since the workers share the pipe
    time.sleep(60)

list(run_in_parallel([report_and_sleep] * 2, None, 2))
"""


def test_workers_exit_when_parent_is_killed():
    with subprocess.Popen([sys.executable, "-c", SCRIPT], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as parent:
        workers = [psutil.Process(int(parent.stdout.readline())) for _ in range(2)]
        parent.kill()
    _, alive = psutil.wait_procs(workers, timeout=4)
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)
