"""Keeping the author's paths and names out of a bundle, and finding those that remain."""

import getpass
import os
import re
import socket
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from dgfreq.tasks.work import read_submissions

# A value that is a path, perhaps after a prefix such as "local-dir:".
_PATH = re.compile(r"([\w-]+:)?((?:~\w*|\.\.)?/(?!/).+)")
# A path or an email address within any text. Each starts a word, which keeps the search linear.
_TELLING = r"(?<![\w./)\]}<>*-])~?(?:/[\w.-]+){2,}|(?<!\S)~/\S+"
_TELLING += r"|(?<![\w.+-])[\w.+-]+@[\w-]+\.[a-z.]+\b"
# Names of users, hosts and partitions that tell nothing, and that any code may hold.
_ORDINARY = {"root", "user", "test", "localhost", "gpu", "cpu", "main", "default", "normal"}


def _names_of_author(sweep: Path) -> set[str]:
    host = socket.gethostname()
    names = {getpass.getuser(), Path.home().name, host, host.partition(".")[0]}
    names |= {os.environ.get(variable, "") for variable in ("USER", "SLURM_CLUSTER_NAME")}
    for launcher in (submission.launcher for submission in read_submissions(sweep)):
        names |= {launcher.account, launcher.partition, str(launcher.sbatch.get("clusters", ""))}
    return {name for name in names if len(name) > 1} - _ORDINARY


def _any_of(words: Iterable[str]) -> str:
    choices = "|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)"
    return rf"(?<![a-z0-9])(?:{choices})(?![a-z])"


class Anonymiser:
    """Replaces paths in what dgfreq has written. The user's source is only searched.

    Attributes:
        stand_ins: what each path has become. Different paths stay different, and so do their rows.
        found: for each name or path that remains, the places that hold it.
    """

    def __init__(self, sweep: Path) -> None:
        self.names = re.compile(_any_of(_names_of_author(sweep)), re.IGNORECASE)
        self.telling = re.compile(f"{_TELLING}|{self.names.pattern}", re.IGNORECASE)
        self.stand_ins: dict[str, str] = {}
        self.found: dict[str, list[str]] = defaultdict(list)

    def _stand_in(self, path: str) -> str:
        suffix = re.search(r"(\.[a-z]{1,3})?$", path)
        return self.stand_ins.setdefault(
            path, f"external/{len(self.stand_ins) + 1}{suffix and suffix[0]}"
        )

    def clean(self, value: Any) -> Any:
        """A copy of some dictionaries, lists and text, without the paths."""
        if isinstance(value, dict):
            return {self.clean(k): self._field(k, item) for k, item in value.items()}
        if isinstance(value, list):
            return list(map(self.clean, value))
        if isinstance(value, str) and (match := _PATH.fullmatch(value)):
            return (match[1] or "") + self._stand_in(match[2])
        return value

    def _field(self, name: str, value: Any) -> Any:
        if name in ("classes", "class_names", "domains"):  # Open Images has the class "/m/01g317".
            return value
        if name == "dataset_title":  # The name of a folder.
            return self.names.sub("anonymous", value)
        if name == "fallback" and value:  # It quotes an error.
            return "A fast step failed."
        return self.clean(value)

    def image_name(self, name: str) -> str:
        """A table may list its images by their whole paths."""
        return f"{self.clean(os.path.dirname(name))}/{Path(name).name}" if "/" in name else name

    def search(self, place: str, contents: bytes) -> None:
        """Note what a file's name or its lines give away."""
        lines = contents.decode(errors="replace").split("\n")
        for number, line in enumerate([place, *lines]):
            for text in set(self.telling.findall(line)) - {"/usr/bin/env"}:
                self.found[text].append(f"{place}:{number}" if number else place)
