import concurrent.futures
import os

import pytest

from gradlint.static import batch


def process_of(path):
    return path, os.getpid()


def test_workers_keep_the_order():
    paths, processes = zip(*batch._map(process_of, "abcdefgh", workers=2), strict=True)
    assert paths == tuple("abcdefgh")
    assert os.getpid() not in processes


def test_a_system_that_refuses_workers_is_checked_without_them(monkeypatch):
    def refuse(*arguments):
        raise OSError("no semaphores")

    monkeypatch.setattr(concurrent.futures, "ProcessPoolExecutor", refuse)
    assert batch._map(process_of, "ab", workers=2) == [("a", os.getpid()), ("b", os.getpid())]


@pytest.mark.parametrize(("cores", "workers"), [({3}, 1), ({0, 5, 6}, 3)])
def test_workers_stay_within_the_affinity_mask(monkeypatch, cores, workers):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: cores, raising=False)
    assert batch._workers(1000) == workers
