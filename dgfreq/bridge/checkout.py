"""Finding the user's checkout of DomainBed."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

from dgfreq.errors import UserError

_HOW = (
    "git clone https://github.com/facebookresearch/DomainBed, check out b93c22a, and set "
    "DOMAINBED_PATH to that folder."
)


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
    except ModuleNotFoundError as error:
        raise UserError(f"DomainBed needs {error.name}. Run: pip install wilds pytz") from None
