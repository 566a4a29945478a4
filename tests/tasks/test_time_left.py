"""Estimates of the time left, against simulated and real launches."""

import heapq
import json
import random
import re

import pytest
from helpers import TINY, run_folders

from dgfreq.files import lock_on
from dgfreq.runs.folder import RunFolder
from dgfreq.tasks import local
from dgfreq.tasks.time_left import Effort, time_left


def simulated(tasks, slots):
    """Each (group, duration) with its start, if a free slot always takes the next."""
    free = [0.0] * slots
    for group, duration in tasks:
        yield group, duration, (start := heapq.heappop(free))
        heapq.heappush(free, start + duration)


@pytest.mark.parametrize("seed", range(20))
def test_it_is_within_half_of_the_truth_or_else_a_lower_bound(seed):
    """The groups come in turn, and differ up to thirtyfold."""
    rng = random.Random(seed)
    usual = [60 * 30 ** rng.random() for _ in range(3)]
    groups = [group for _ in range(3) for group in range(3) for _ in range(8)]
    slots, has_steps = rng.choice([1, 2, 4]), rng.random() < 0.5
    tasks = list(simulated([(g, usual[g] * rng.uniform(0.8, 1.2)) for g in groups], slots))
    end, estimates = max(start + duration for _, duration, start in tasks), 0
    for now in (end * percent / 100 for percent in range(1, 90)):
        efforts = {}
        for number, (group, duration, start) in enumerate(tasks):
            seconds = min(max(0, now - start), duration)
            share = seconds / duration if has_steps or seconds == duration else 0
            efforts[str(number)] = Effort(group, seconds, share)
        seconds, untimed = time_left(efforts, slots)
        assert seconds < 1.5 * (end - now)
        assert untimed or seconds > (end - now) / 1.5
        estimates += not untimed
    assert estimates > 45


def test_an_old_report_does_not_slow_the_pace(tmp_path):
    (tmp_path / "progress.json").write_text('{"step": 30, "steps": 100, "seconds": 5}')
    effort = Effort("group")
    for seconds in (6, 15):
        effort = local._updated(effort, seconds, RunFolder(tmp_path))
        assert time_left({"task": effort}, 1) == (pytest.approx(14), 0)


@pytest.mark.slow
def test_a_launch_and_status_time_each_method_apart(call, tmp_path, monkeypatch):
    seen = []

    def watch(efforts, slots):
        seen.append(time_left(efforts, slots)[1])
        return 100, seen[-1]

    monkeypatch.setattr(local, "time_left", watch)
    monkeypatch.setattr(local, "_SILENCE", 0)
    flags = "--algorithms", "ERM", "Cutout", "--n_trials", 2, "--test_envs", 0, "--max_parallel", 1
    said = call("sweep", "launch", *TINY, *flags, "--output_dir", tmp_path)
    assert 2 in seen and seen[-1] == 0  # Cutout's two runs, until one of them has been timed.
    assert re.search("at least 0:01:40 left.*about 0:01:40 left", said, re.S)

    runs = {}
    for folder in run_folders(tmp_path):
        spec = json.loads((folder / "run.json").read_text())["spec"]
        runs[spec["algorithm"], spec.get("trial_seed", 0)] = folder

    def report(run, step, seconds):
        progress = {"step": step, "steps": 100, "seconds": seconds}
        (runs[run] / "progress.json").write_text(json.dumps(progress))
        if step < 100:
            (runs[run] / "done").unlink(missing_ok=True)

    report(("ERM", 0), 100, 60)
    report(("ERM", 1), 100, 60)
    report(("Cutout", 0), 100, 600)
    report(("Cutout", 1), 1, 20)  # Mostly its start.
    with lock_on(runs["Cutout", 1]):
        assert "About 0:09:40 left" in call("sweep", "status", "--output_dir", tmp_path)
        report(("Cutout", 0), 1, 20)
        report(("ERM", 1), 50, 30)
        with lock_on(runs["ERM", 1]):
            assert "At least 0:00:30 left" in call("sweep", "status", "--output_dir", tmp_path)
