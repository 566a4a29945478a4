"""What DomainBed's records leave unsaid: domain names, classes and the network."""

from typing import Any

# Domains and the number of classes.
_DATASETS = {
    "ColoredMNIST": ("+90% +80% -90%", 2),
    "RotatedMNIST": ("0 15 30 45 60 75", 10),
    "VLCS": ("C L S V", 5),
    "PACS": ("A C P S", 7),
    "OfficeHome": ("A C P R", 65),
    "TerraIncognita": ("L100 L38 L43 L46", 10),
    "DomainNet": ("clip info paint quick real sketch", 345),
}


def domain_names(dataset: str, count: int) -> tuple[str, ...]:
    names = _DATASETS.get(dataset, ("", 0))[0].split()
    return tuple(names if len(names) == count else (f"env{i}" for i in range(count)))


def chance(dataset: str) -> float | None:
    return 1 / _DATASETS[dataset][1] if dataset in _DATASETS else None


def backbone(dataset: str, hparams: dict[str, Any]) -> str:
    """The network that DomainBed built, which is not always the one that was asked for."""
    if hparams.get("backbone"):
        return hparams["backbone"]
    size = hparams.get("image_size", 28 if dataset.endswith(("MNIST", "28")) else 224)
    if size in (28, 32):
        return "mnist_cnn" if size == 28 else "wrn16_2"
    if hparams.get("vit"):
        return "dinov2"
    if hparams.get("resnet50_augmix"):
        return "resnet50.ram_in1k"
    return "resnet18" if hparams.get("resnet18") else "resnet50"
