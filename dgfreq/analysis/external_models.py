"""`--model`: models that are analysed on any folder of images."""

from collections.abc import Sequence
from pathlib import Path

from dgfreq.analysis.subjects import Subject
from dgfreq.datasets.layout import key_of
from dgfreq.datasets.loose import LooseImages
from dgfreq.errors import UserError
from dgfreq.inference.models import class_names, labels_by_key, open_model
from dgfreq.inference.origin import DataOrigin
from dgfreq.reporting.runs import distinct_names
from dgfreq.spec import RunSpec, Site
from dgfreq.training.checkpoints import checkpoint_file


def _place(source: str, last: bool) -> tuple[str, str]:
    """What tables call it after, and what is opened."""
    if not (path := Path(source).expanduser()).exists():
        return source, source
    path = path.resolve()
    is_run = path.is_dir() and not (path / "config.json").exists()
    return str(path), str(checkpoint_file(path, "last" if last else "selected") if is_run else path)


def given_models(
    sources: Sequence[str], site: Site, image_size: int | None, last: bool
) -> list[Subject]:
    """Open the models. If one lacks a class of the folder, own predictions serve as labels."""
    if not site.data_dir:
        raise UserError("--model needs --data_dir, a folder or a table of images.")
    folder = LooseImages(site.data_dir)
    folder.classes  # noqa: B018 (An empty folder is refused before any weights are fetched.)
    places = dict(_place(source, last) for source in sources)
    models = {}
    for place, checkpoint in places.items():
        model = open_model(checkpoint, image_size=image_size)
        if image_size not in (None, model.input_shape[1]):
            raise UserError(
                f"{place} takes {model.input_shape[1]} px. Only a timm name takes others."
            )
        classes = class_names(model, checkpoint)
        models[place] = tuple(model.input_shape), classes, labels_by_key(model, classes)
    folder.find_classes({key for *_, labels in models.values() for key in labels})
    present = set(map(key_of, folder.classes))
    own_predictions = not all(present <= labels.keys() for *_, labels in models.values())

    names, subjects = distinct_names(places), []
    for place, (shape, classes, _) in models.items():
        spec = RunSpec("", "ERM", (), "domainbed", folder.hparams | {"image_size": shape[1]})
        columns = {"dataset": folder.title, "algorithm": names[place], "run": names[place]}
        columns["labels"] = "own predictions" if own_predictions else "folders"
        columns["_baseline"] = next(iter(names.values()))
        subject = Subject(DataOrigin(spec, site.data_dir), columns | {"trial": 0, "step": 0})
        subject.checkpoint, subject.classes, subject.input_shape = places[place], classes, shape
        subject.own_predictions = own_predictions
        subjects.append(subject)
    return subjects
