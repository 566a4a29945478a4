"""Choosing the device and the precision, and setting the process up for speed."""

import ctypes
import os
import platform

import torch

from dgfreq.errors import UserError

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def _gpu_was_given() -> bool:
    """Whether a scheduler or the user has set a GPU aside for this process."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "").partition(",")[0]
    return first not in ("", "-1", "NoDevFiles") or bool(os.environ.get("SLURM_JOB_GPUS"))


def _unusable(reason: str) -> UserError:
    return UserError(
        f"torch {torch.__version__} cannot use the GPU on {platform.node()}: {reason}. Install a "
        "build of torch that suits the card and its driver (see pytorch.org/get-started), choose "
        "other nodes with --constraint, or use --device cpu."
    )


def choose_device(name: str) -> torch.device:
    """The device of that name, which works. "auto" never leaves a given GPU idle."""
    if name == "auto":
        name = "cuda" if _gpu_was_given() or torch.cuda.is_available() else "cpu"
    kind, _, number = name.partition(":")
    if name != "cpu" and (kind != "cuda" or not (number or "0").isdecimal()):
        raise UserError(f"--device must be cpu, cuda or cuda:N, not {name!r}.")
    if kind == "cpu":
        return torch.device("cpu")
    device, count = torch.device("cuda", int(number or 0)), torch.cuda.device_count()
    if device.index >= count and (count or not _gpu_was_given()):
        raise UserError(
            f"--device {name} does not exist: {count} GPUs are visible. "
            "Check CUDA_VISIBLE_DEVICES, or use --device cpu."
        )
    try:
        # A card that is too old for this torch is "available", until a kernel has to run on it.
        torch.ones(1, device=device).add(1).item()
    except (RuntimeError, AssertionError) as error:  # A build for CPUs alone asserts.
        if "out of memory" in str(error):  # This may pass, so it is worth another attempt.
            raise
        raise _unusable(str(error).partition("\n")[0].rstrip(". ")) from None
    return device


def choose_precision(wanted: str, device: torch.device, allowed: bool = True) -> str:
    """ "auto" is bfloat16 only where the hardware computes in it; emulation is slower."""
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device)[0] >= 8
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    if wanted == "auto":
        return "bf16" if native and allowed else "fp32"
    if wanted == "bf16" and device.type == "cuda" and not native:
        raise UserError(
            f"This run computes in bfloat16, which the GPU on {platform.node()} lacks. Use an "
            "Ampere card or a later one (on SLURM, with --constraint or the profile's gpu_type), "
            "or start anew with --precision fp32."
        )
    return wanted


def tune(device: torch.device) -> None:
    """Process-wide settings, for the processes of dgfreq's commands."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        # The process may have trained another run.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    if platform.libc_ver()[0] == "glibc":
        # glibc unmaps large blocks when they are freed, so each step would fault all its
        # activations' pages in again. Keeping them is about a third faster on a CPU.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
