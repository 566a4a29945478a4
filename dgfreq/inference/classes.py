"""Matching the classes of some data to a model's, by name or through a map."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from dgfreq.datasets.layout import key_of
from dgfreq.errors import UserError, listing, suggest
from dgfreq.tasks.config import read_toml

# The model's labels that one class of the data stands for. A coarser class has several.
Labels = tuple[int, ...]


def _hint(name: str, known: Mapping[str, object]) -> str:
    hint = suggest(name, known)
    return hint if len(hint) < 300 else ""


def read_class_map(source: str, labels: Mapping[str, int], count: int) -> dict[str, Labels]:
    """The model's labels for each class that a map names, by `key_of` that name.

    Args:
        source: "numbers", the name of a map that comes with dgfreq, or a TOML file. Each of its
            entries gives a class of the model's, by name or number, or a list of them.
        labels, count: the model's labels by the keys of their names, and how many it has.
    """
    if source == "numbers":
        widths = range(1, len(str(count)) + 3)  # With leading zeros too.
        return {f"{label:0{width}}": (label,) for label in range(count) for width in widths}
    built_in = {path.stem: path for path in Path(__file__).parent.glob("*.toml")}
    path = built_in.get(source, Path(source).expanduser())

    def label_of(value: object) -> int:
        if type(value) is int and 0 <= value < count:
            return value
        if isinstance(value, str) and key_of(value) in labels:
            return labels[key_of(value)]
        raise UserError(
            f"In {path}, {value!r} is neither the name of one of the model's classes nor a number "
            f"from 0 to {count - 1}. {_hint(value, labels) if isinstance(value, str) else ''}"
        )

    found: dict[str, Labels] = {}
    for name, value in read_toml(str(path)).items():
        members = tuple(sorted(set(map(label_of, value if isinstance(value, list) else [value]))))
        if not members or found.setdefault(key_of(name), members) != members:
            raise UserError(f"{path} must give {name!r} one class, or one list of classes.")
    return found


def unknown_classes(names: Sequence[str], known: Mapping[str, Labels], may_skip: bool) -> UserError:
    remedies = "--skip_unknown_classes to leave them out, or " if may_skip else ""
    numbered = all(name.isdecimal() for name in names)
    return UserError(
        f"The model has no class for these:{listing(names, 10)}\n"
        + ("If they are the model's labels, from 0, give --class_map numbers. " if numbered else "")
        + f"{_hint(names[0], known)} Say which of its classes each stands for with --class_map "
        f'FILE.toml, in lines such as: "{names[0]}" = ["{next(iter(known))}"]\n'
        f"Or give {remedies}--unlabelled to predict without scoring."
    )


def mean_logits(logits: Tensor, groups: Sequence[Labels]) -> Tensor:
    """(N, groups): the log of each group's mean probability, as Geirhos et al. (2019) decide."""
    sizes = logits.new_tensor([math.log(len(group)) for group in groups])
    return _summed_logits(logits.log_softmax(1), groups) - sizes


def _summed_logits(logits: Tensor, groups: Sequence[Labels]) -> Tensor:
    return torch.stack([logits[:, list(group)].logsumexp(1) for group in groups], dim=1)


class ClassMatch:
    """The classes in which a model is scored on some data.

    Attributes:
        present: the data's classes, as the model's labels. Those that are equal have become one.
        groups: these, and each other class of the model's by itself.
        names: for each of `groups`, the model's name, or the data's if it joins several.
        of_data: for each of the data's classes, its index in `groups`.
    """

    def __init__(self, data: Mapping[str, Labels], classes: Sequence[str]) -> None:
        """`data` has the model's labels for each of the data's classes, by name."""
        owners: dict[int, str] = {}
        for name, labels in data.items():
            for label in labels:
                if data[other := owners.setdefault(label, name)] != labels:
                    raise UserError(
                        f"{other} and {name} both stand for the model's class {classes[label]}, "
                        "but are not the same class. Mend --class_map."
                    )
        self.present = sorted(set(data.values()))
        others = [(label,) for label in range(len(classes)) if label not in owners]
        self.groups = sorted([*self.present, *others])
        self.names = [owners[g[0]] if len(g) > 1 else classes[g[0]] for g in self.groups]
        index = {group: number for number, group in enumerate(self.groups)}
        self.of_data = [index[labels] for labels in data.values()]

    def among_all(self, logits: Tensor) -> Tensor:
        """(N, groups). A coarser class has the sum of its members' probabilities."""
        return _summed_logits(logits, self.groups)

    def among_present(self, logits: Tensor) -> Tensor:
        """(N, present), as ImageNet-R and the shape-bias benchmark score a model."""
        return mean_logits(logits, self.present)
