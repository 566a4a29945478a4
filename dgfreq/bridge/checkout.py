"""Finding the user's checkout of DomainBed."""

import importlib
import importlib.util
import os
import sys
import traceback
from pathlib import Path
from typing import Any

from dgfreq.errors import UserError

_HOW = (
    "git clone https://github.com/facebookresearch/DomainBed, check out b93c22a, and set "
    "DOMAINBED_PATH to that folder."
)
# What to install for the modules that DomainBed and its forks import. wilds omits its pytz.
_PIP_NAMES = {name: name for name in ("gdown", "imageio", "einops", "torchvision")} | {
    "backpack": "backpack-for-pytorch",
    "clip": "git+https://github.com/openai/CLIP.git",
    "cv2": "opencv-python",
    "open_clip": "open_clip_torch",
    "ot": "POT",
    "skimage": "scikit-image",
    "wilds": "wilds pytz",
    "yaml": "PyYAML",
}


def locate() -> Path | None:
    """The checkout in DOMAINBED_PATH or on Python's path. It can be imported afterwards."""
    if named := os.environ.get("DOMAINBED_PATH"):
        given = Path(named).expanduser().absolute()
        roots = [p for p in (given, given.parent) if (p / "domainbed" / "algorithms.py").exists()]
        if not roots:
            raise UserError(f"DOMAINBED_PATH={named} holds no domainbed/algorithms.py. Run {_HOW}")
        if str(roots[0]) not in sys.path:
            sys.path.insert(0, str(roots[0]))
        return roots[0]
    spec = importlib.util.find_spec("domainbed")
    return Path(spec.origin).parent.parent if spec and spec.origin else None


def hint() -> str:
    return "" if locate() else f" For DomainBed's names, run {_HOW}"


def module(name: str) -> Any:
    """`domainbed.<name>`."""
    if not locate():
        raise UserError(f"This needs a checkout of DomainBed. Run {_HOW}")
    # wilds would ask the network for its latest version, in a thread, if this could be imported.
    sys.modules.setdefault("outdated", None)  # type: ignore[arg-type]
    try:
        return importlib.import_module(f"domainbed.{name}")
    except Exception as error:
        raise UserError(_import_problem(name, error)) from None


def _import_problem(name: str, error: Exception) -> str:
    missing = error.name if isinstance(error, ModuleNotFoundError) else None
    if missing and missing != "domainbed" and "." not in missing:
        # Anyone can publish a package under a name that we do not know.
        advice = "See the fork's instructions for where it comes from."
        if file := next(Path(str(locate())).glob(f"domainbed/**/{missing}.py"), None):
            advice = f"If it means {file}, add that file's folder to PYTHONPATH."
        elif missing in _PIP_NAMES:
            advice = f"Run: pip install {_PIP_NAMES[missing]}"
        return f"The DomainBed in {locate()} imports {missing}, which cannot be found. {advice}"
    # A fault of the checkout, or a package that is installed in a version that it does not expect.
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if Path(frame.filename).is_relative_to(str(locate()))]
    where = f" in {theirs[-1].filename}, line {theirs[-1].lineno}" if theirs else ""
    return f"Importing domainbed.{name} failed{where}. {type(error).__name__}: {error}"
