"""Labelling in several processes: on a Dask cluster, and concurrently on one cache."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import psutil
import pytest
from distributed import Client, LocalCluster

from hyperdn_lib.search import labels
from hyperdn_lib.search.labelling import label_source
from hyperdn_lib.study.study import Study
from hyperdn_lib.utils.cache import Cache

pytestmark = pytest.mark.slow

SOURCE, LABEL_COUNT = labels.Source("huber-tv", "gaussian", "bundled-train", 80), 48


@pytest.fixture(scope="module")
def expected_labels(tmp_path_factory):
    return label_source(SOURCE, LABEL_COUNT, Cache(tmp_path_factory.mktemp("cache")), jobs=1)


def assert_labels_equal(a, b):
    pd.testing.assert_frame_equal(a.table.drop(columns="seconds"), b.table.drop(columns="seconds"), check_exact=True)


@pytest.mark.filterwarnings("error:the workers loaded")
def test_cluster_computes_equal_labels_when_a_worker_is_killed(expected_labels, tmp_path):
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        LocalCluster(**options) as cluster,
        Client(cluster, set_as_default=False) as client,
        ThreadPoolExecutor() as pool,
    ):
        pids = set(client.run(os.getpid).values())
        study = Study("quick", {"scheduler": cluster.scheduler_address}, tmp_path)
        future = pool.submit(study.get_labels, {SOURCE: LABEL_COUNT})
        while not future.done() and not list(tmp_path.rglob("labels/*/*.json")):
            time.sleep(0.02)
        assert not future.done() and any(client.processing().values())
        psutil.Process(min(pids)).kill()
        assert_labels_equal(future.result(120)[0], expected_labels)
        assert os.getpid() not in pids and len(pids) == 2


def test_concurrent_processes_leave_the_cache_consistent(expected_labels, tmp_path):
    code = "import sys; from hyperdn_lib.search.labelling import *\n"
    code += f"label_source({SOURCE}, 24, Cache(sys.argv[1]), jobs=1)"
    processes = [subprocess.Popen([sys.executable, "-c", code, tmp_path]) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    cache = Cache(tmp_path)
    cached_labels = label_source(SOURCE, 24, cache, jobs=1)
    assert cache.hit_counts["labels"] == 24
    assert_labels_equal(cached_labels, expected_labels[:24])
