"""Opening a run, an exported folder or a timm name as one kind of model."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from dgfreq.datasets.layout import key_of
from dgfreq.errors import UserError, suggest
from dgfreq.hparams import resolve
from dgfreq.inference.origin import DataOrigin
from dgfreq.networks.backbone import Backbone
from dgfreq.networks.catalogue import architecture_named, as_backbone
from dgfreq.networks.network import Network, Normalize
from dgfreq.protocols.common import COMMON
from dgfreq.protocols.inputs import Normalization
from dgfreq.runs.collect import collect
from dgfreq.spec import Site
from dgfreq.training import checkpoints


class TimmClassifier(nn.Module):
    """A timm model with its own head, from images in [0, 1] to logits.

    Attributes:
        synonyms: for each class, the other names that a folder may have.
    """

    def __init__(
        self, backbone: Backbone, normalization: Normalization, input_shape: Sequence[int]
    ) -> None:
        super().__init__()
        from timm.data import ImageNetInfo, infer_imagenet_subset

        self.normalize, self.backbone = Normalize(normalization, input_shape[0]), backbone
        self.input_shape, self.num_classes = tuple(input_shape), backbone.n_outputs
        config: Any = backbone.body.pretrained_cfg
        self.classes = [str(label) for label in range(backbone.n_outputs)]
        self.synonyms: list[list[str]] = []
        if names := config.get("label_names"):
            self.classes = list(names.values() if isinstance(names, dict) else names)
        elif subset := infer_imagenet_subset(config):
            info = ImageNetInfo(subset)
            self.synonyms = [
                [*info.label_name_to_description(name).split(", "), name]
                for name in info.label_names()
            ]
            # ImageNet has two classes called "crane", which their WordNet ids tell apart.
            uses = Counter(first for first, *_ in self.synonyms)
            self.classes = [
                first if uses[first] == 1 else f"{first} {wordnet_id}"
                for first, *_, wordnet_id in self.synonyms
            ]

    def forward(self, images: Tensor) -> Tensor:
        return self.backbone(self.normalize(images))


def open_exported(folder: Path) -> TimmClassifier:
    import timm

    if not (folder / "model.safetensors").is_file():
        raise UserError(f"{folder} has no model.safetensors, and no other format is opened.")
    try:
        body: Any = timm.create_model(f"local-dir:{folder}", pretrained=True)
    except Exception as error:  # Of JSON, safetensors or the model's constructor.
        raise UserError(f"timm cannot load {folder}: {str(error)[:300]}") from None
    config, backbone = body.pretrained_cfg, as_backbone(body)
    backbone.measure(folder.name, config["input_size"])
    return TimmClassifier(backbone, (config["mean"], config["std"]), config["input_size"]).eval()


def _open_timm(name: str, image_size: int | None, text_classes: Sequence[str]) -> nn.Module:
    import timm

    if not timm.is_model(name):
        hint = suggest(name, timm.list_models(pretrained=True) + timm.list_models())
        hint = hint if len(hint) < 200 else ""
        raise UserError(f"{name!r} is neither a file, a folder nor a model of timm's. {hint}")
    architecture = architecture_named(name, True)
    config: Any = timm.get_pretrained_cfg((architecture.weights or name).partition("@")[0])
    shape = config.input_size[0], *[image_size or config.input_size[1]] * 2
    is_clip = "clip" in name and "_in1" not in name  # Its last layer leads to the space of text.
    if is_clip and any(text_classes):
        head = {"backbone": name, "head_init": "text", "class_names": list(text_classes)}
        model: Any = Network(shape, len(text_classes), resolve(COMMON, {}) | head)
        model.classes = list(text_classes)
        return model.eval()
    if is_clip or not config.num_classes:
        raise UserError(f"{name} has no classifier. Train one on it, and give that run instead.")
    assert architecture.make_with_head
    backbone = architecture.make_with_head(shape)
    backbone.measure(name, shape)
    return TimmClassifier(backbone, architecture.normalization, shape).eval()


def is_export(path: Path) -> bool:
    # A run's folder may hold an export too, of any of its checkpoints.
    return (path / "config.json").exists() and not (path / "results.jsonl").exists()


def open_model(
    source: str,
    checkpoint: str = "selected",
    image_size: int | None = None,
    text_classes: Sequence[str] = (),
) -> Any:
    """A model with `input_shape` and `classes`.

    Only a timm name takes an `image_size`. CLIP's gets a zero-shot head for `text_classes`.
    """
    path = Path(source).expanduser()
    if path.is_dir() and not is_export(path):
        return checkpoints.load(path, checkpoint)
    if checkpoint != "selected":
        raise UserError(f"--checkpoint chooses within a run's folder, and {source} is not one.")
    if is_export(path) or path.name == "model.safetensors":
        return open_exported(path if path.is_dir() else path.parent)
    return checkpoints.load(path) if path.exists() else _open_timm(source, image_size, text_classes)


def class_names(model: Any, source: str, given: Sequence[str] | None = None) -> list[str]:
    """The `given` class names, else the model's own, else those of the data it trained on."""
    if given:
        if len(given) != model.num_classes:
            raise UserError(f"The model has {model.num_classes} classes, not {len(given)}.")
        return list(given)
    if model.classes:
        return list(model.classes)
    path = Path(source).expanduser()
    try:
        origin = DataOrigin.of(collect([path if path.is_dir() else path.parent]).finished[-1])
        data = (dataset := origin.dataset(Site())).load()
        origin.splits(dataset, data)
        return [str(name) for name in data.classes]
    except (UserError, IndexError) as error:
        reason = error if isinstance(error, UserError) else "Its run has not finished."
        raise UserError(
            f"{source} does not hold its classes' names, and its data did not give them: {reason}\n"
            "Give them as --classes, in the order of their labels."
        ) from None


def labels_by_key(model: Any, classes: Sequence[str]) -> dict[str, int]:
    """The label for each name that a class's folder may have, unless two classes share it."""
    labels = defaultdict(set)
    for label, names in enumerate(getattr(model, "synonyms", ())):
        for name in names:
            labels[key_of(name)].add(label)
    synonyms = {key: min(found) for key, found in labels.items() if len(found) == 1}
    return synonyms | {key_of(name): label for label, name in enumerate(classes)}
