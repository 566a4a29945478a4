"""Sharing a machine's GPUs and cores between tasks."""

import os
from typing import NamedTuple

import psutil

from dgfreq.files import usable_cores
from dgfreq.tasks import sbatch
from dgfreq.tasks.child import in_child
from dgfreq.tasks.config import Launcher
from dgfreq.tasks.work import Work


class Slot(NamedTuple):
    """A place for one task at a time: its CUDA_VISIBLE_DEVICES, if any, and its threads."""

    gpu: str | None
    threads: int


def _count_gpus() -> int:
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _thread_cap() -> int | None:
    """The most threads per process that the user's environment allows."""
    values = (os.environ.get(name, "") for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"))
    outermost = (value.partition(",")[0].strip() for value in values)  # "4,2" is for nested loops.
    return min((int(n) for n in outermost if n.isdecimal() and int(n) > 0), default=None)


def visible_gpus(device: str, in_job: bool) -> list[str]:
    """The values of CUDA_VISIBLE_DEVICES that give a task one GPU each."""
    if device == "cpu":
        return []
    listed = [gpu for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu]
    if in_job:
        return [gpu for gpu in listed if gpu != "NoDevFiles"]
    count = in_child(_count_gpus)
    if count and listed and all(gpu.startswith("MIG-") for gpu in listed):
        count = len(listed)  # A process sees only the first slice, but each task gets its own.
    gpus = listed[:count] or [str(number) for number in range(count)]
    return [gpus[int(device[5:])]] if device.startswith("cuda:") else gpus


def make_slots(work: Work, launcher: Launcher, gpus: list[str], tasks: int) -> list[Slot]:
    """Slots for `tasks` tasks in all. GPUs take turns, so that few tasks spread over them."""
    cores = usable_cores()
    if launcher.command_launcher == "slurm":
        options = sbatch.options(launcher)
        per_gpu = int(options.get("cpus-per-gpu", 0)) * len(gpus)
        cores = min(cores, int(options.get("cpus-per-task", per_gpu or cores)))
        count = max(1, len(gpus)) * launcher.runs_per_gpu
    elif launcher.command_launcher != "local":
        count = 1  # Another launcher has shared out the machine.
    elif gpus:
        count = min(len(gpus) * launcher.runs_per_gpu, launcher.max_parallel or tasks)
    else:
        # One thread per run is the most efficient use of cores, as far as memory allows.
        fitting = int(0.8 * psutil.virtual_memory().total) // work.memory
        count = launcher.max_parallel or max(1, min(cores, fitting))
    count = max(1, min(count, tasks))
    threads = max(1, min(cores // count, _thread_cap() or cores))
    return [Slot(gpus[n % len(gpus)] if gpus else None, threads) for n in range(count)]
