"""Small frames of a stack are processed in threads or processes, with the same results as one at a time."""

import threading

import numba
import numpy as np
import pytest

import hyperdn_lib as hd
from hyperdn_lib.image import parallel_frames
from hyperdn_lib.utils.jit import map_in_threads


@pytest.fixture
def stack(photo, monkeypatch):
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 2)
    return np.stack([hd.add_noise(photo[20 * seed :][:56, :64], "gaussian", seed).image for seed in range(6)])


@pytest.mark.parametrize("denoiser", ["l2-tv", "l2-tv-bregman", "mapped-tv"])
def test_solve_equals_loop_over_frames(denoiser, stack, monkeypatch):
    monkeypatch.setattr(parallel_frames, "BUFFERED_BATCH_COUNT", 2)
    weights = np.linspace(0.05, 0.5, len(stack)).tolist()
    expected = [hd.solve(y, denoiser, lam=lam) for y, lam in zip(stack, weights, strict=True)]
    np.testing.assert_array_equal(hd.solve(stack, denoiser, lam=weights, channel_axis=-1), expected)


@pytest.mark.filterwarnings("error:the workers loaded")
@pytest.mark.parametrize("process_count", [1, 2])
def test_denoise_equals_loop_over_frames(process_count, stack, monkeypatch):
    monkeypatch.setattr(parallel_frames, "MIN_FRAMES_PER_PROCESS", len(stack) // process_count)
    assert parallel_frames.choose_process_count(stack) == process_count
    result, expected = hd.denoise(stack, channel_axis=-1), [hd.denoise(y) for y in stack]
    np.testing.assert_array_equal(result.image, [frame.image for frame in expected])
    np.testing.assert_array_equal(result.weights, [frame.weights for frame in expected])
    assert result.params["lam"] == [frame.params["lam"] for frame in expected]


def test_processes_yield_results_in_order_and_raise_errors(stack):
    frames = [*stack, *stack[::-1]]
    assert list(parallel_frames.map_frames_in_processes(np.sum, frames, 2)) == [np.sum(y) for y in frames]
    with pytest.raises(ValueError, match="infs or NaNs"):
        list(parallel_frames.map_frames_in_processes(np.asarray_chkfinite, [*frames, stack[0] * np.nan], 2))


def test_processes_receive_changes_to_a_memory_mapped_stack(stack, tmp_path):
    np.save(tmp_path / "stack.npy", stack)
    mapped = np.load(tmp_path / "stack.npy", mmap_mode="c")
    mapped *= 2
    maxima = list(parallel_frames.map_frames_in_processes(np.max, list(np.asarray(mapped)), 2))
    assert maxima == [2 * y.max() for y in stack]


@pytest.mark.parametrize(
    ("side", "frame_count", "thread_count", "expected"),
    [(32, 799, 4, 1), (32, 1000, 4, 2), (32, 1000, 1, 1), (32, 10**5, 64, 8), (256, 10**5, 4, 1)],
)
def test_process_count_is_bounded(side, frame_count, thread_count, expected, monkeypatch):
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", thread_count)
    assert parallel_frames.choose_process_count([np.empty((side, side, 3))] * frame_count) == expected


@pytest.mark.parametrize("denoiser", ["l2-tv-bregman", "l2-tgv-120"])
def test_oracle_does_not_depend_on_thread_count(denoiser, stack, photo, monkeypatch):
    threaded = hd.oracle(stack[0], photo[:56, :64], denoiser)
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 1)
    sequential = hd.oracle(stack[0], photo[:56, :64], denoiser)
    np.testing.assert_array_equal(threaded.surface, sequential.surface)
    assert threaded.params == sequential.params


def test_error_in_later_frame_is_raised(stack):
    stack[4, 0, 0] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        hd.solve(stack, "l2-tv", lam=0.1, channel_axis=-1)


def test_custom_denoiser_runs_in_calling_thread(stack):
    threads = set()

    def record_thread(y, weight):
        threads.add(threading.current_thread())
        return y

    hd.solve(stack, hd.Denoiser(record_thread, weight=(0.1, 1)), weight=0.5, channel_axis=-1)
    assert threads == {threading.current_thread()}


def test_nested_map_in_threads_runs_in_outer_thread(stack):
    def uses_one_thread(_):
        return set(map_in_threads(lambda _: threading.get_ident(), range(2))) == {threading.get_ident()}

    assert all(map_in_threads(uses_one_thread, range(4)))
