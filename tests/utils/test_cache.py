from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

import hyperdn_lib as hd
from hyperdn_lib.search.labelling import label_source
from hyperdn_lib.search.labels import Source
from hyperdn_lib.utils.cache import NPY_CODEC, Cache, CacheTask
from hyperdn_lib.utils.cache_keys import compute_cache_key


def test_only_missing_tasks_run_and_results_keep_their_order(tmp_path):
    store, calls = Cache(tmp_path), []

    def square(number):
        calls.append(number)
        return {"square": np.int64(number) ** 2}

    def get_squares(numbers):
        tasks = [CacheTask(f"squares/{number}", partial(square, number)) for number in numbers]
        return [result["square"] for result in store.get_or_compute("results", tasks, batch_size=2)]

    assert get_squares([3, 1, 3]) == [9, 1, 9]
    assert get_squares([2, 1, 3]) == [4, 1, 9]
    assert calls == [3, 1, 2] and store.hit_counts == {"results": 3}


def test_results_before_a_failure_are_kept(tmp_path):
    tasks = [CacheTask("ones", partial(np.ones, 2)), CacheTask("invalid", partial(np.ones, -1))]
    with pytest.raises(ValueError, match="negative"):
        Cache(tmp_path).get_or_compute("features", tasks, NPY_CODEC)
    assert [path.name for path in tmp_path.glob("features/*.npy")] == ["ones.npy"]
    assert np.load(tmp_path / "features" / "ones.npy").tolist() == [1, 1]


def test_cache_directory_does_not_affect_keys(tmp_path):
    assert compute_cache_key(Cache(tmp_path / "first")) == compute_cache_key(Cache(tmp_path / "second"))


@pytest.mark.parametrize("damaged_name", ["number.json", "number.json.check"])
def test_damaged_result_is_recomputed(damaged_name, tmp_path):
    tasks = [CacheTask("number", lambda: 1234)]
    Cache(tmp_path).get_or_compute("results", tasks)
    (tmp_path / "results" / damaged_name).write_text("{}")
    assert Cache(tmp_path).get_or_compute("results", tasks) == [1234]


def test_result_that_another_process_stored_meanwhile_is_not_replaced(tmp_path):
    """On Windows, replacing a file that the other process has mapped raises PermissionError."""

    def compute_second():
        Cache(tmp_path).get_or_compute("features", [CacheTask("key", partial(np.ones, 1))], NPY_CODEC)
        return np.zeros(1)

    assert Cache(tmp_path).get_or_compute("features", [CacheTask("key", compute_second)], NPY_CODEC) == [1]


def test_result_follows_the_files_that_nested_tasks_read_but_not_temporary_files(tmp_path):
    store, input_path = Cache(tmp_path), tmp_path / "input.txt"

    def read_input():
        (tmp_path / "temporary.txt").write_text(input_path.read_text())
        return (tmp_path / "temporary.txt").read_text()

    get_inner = partial(store.get_or_compute, "inner", [CacheTask("key", read_input)])
    for text in ("a", "b"):
        input_path.write_text(text)
        assert get_inner() == [text] and store.get_or_compute("outer", [CacheTask("key", get_inner)]) == [[text]]
    (tmp_path / "temporary.txt").write_text("unrelated")
    (tmp_path / "inner" / "key.json").unlink()
    assert store.get_or_compute("outer", [CacheTask("key", get_inner)]) == [["b"]] and store.hit_counts["outer"] == 1


def read_scale():
    return float(Path("scale.txt").read_text())


@pytest.mark.parametrize("is_memoised", [False, True])
def test_labels_follow_a_file_that_the_denoiser_opens(is_memoised, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store, best_widths = Cache("cache"), []

    def make_source(get_scale):
        blur = hd.Denoiser(lambda y, width: gaussian_filter(y, width * get_scale(), axes=(0, 1)), width=(0.1, 5))
        hd.solve(np.zeros((4, 4)), blur, width=1)  # a memoised function reads the file only now
        return Source(blur, "gaussian", "bundled-train", 32)

    for scale in ("1", "3", "3"):
        Path("scale.txt").write_text(scale)
        source = make_source(cache(read_scale) if is_memoised else read_scale)
        best_widths.append(label_source(source, 2, store, jobs=1).table["best_width"].to_numpy())
    assert best_widths[1] == pytest.approx(best_widths[0] / 3, rel=0.1) and store.hit_counts["labels"] == 2
