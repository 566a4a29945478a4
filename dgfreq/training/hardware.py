"""Choosing the device and the precision, and setting the process up for speed."""

import ctypes
import platform

import torch

from dgfreq.errors import UserError

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, number = name.partition(":")
    if name != "cpu" and (kind != "cuda" or not (number or "0").isdecimal()):
        raise UserError(f"--device must be cpu, cuda or cuda:N, not {name!r}.")
    if kind == "cpu":
        return torch.device("cpu")
    if int(number or 0) >= torch.cuda.device_count():
        raise UserError(
            f"--device {name} does not exist: {torch.cuda.device_count()} GPUs are visible. "
            "Check CUDA_VISIBLE_DEVICES, or use --device cpu."
        )
    return torch.device("cuda", int(number or 0))


def choose_precision(wanted: str, device: torch.device, allowed: bool = True) -> str:
    """ "auto" is bfloat16 only where the hardware computes in it; emulation is slower."""
    if wanted != "auto":
        return wanted
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device)[0] >= 8
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return "bf16" if native and allowed else "fp32"


def tune(device: torch.device) -> None:
    """Process-wide settings, for processes that dgfreq's commands own."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    if platform.libc_ver()[0] == "glibc":
        # glibc unmaps large blocks when they are freed, so each step would fault all its
        # activations' pages in again. Keeping them is about a third faster on a CPU.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
