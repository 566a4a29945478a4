"""`evaluate`, `export`, `cache`, and the callbacks."""

import json
import resource
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from helpers import PLUGIN, assert_same_run, cli, records, stop_at, write_plugin
from PIL import Image
from sklearn.metrics import f1_score, log_loss
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torchvision import transforms as T

import dgfreq
from dgfreq.metrics import METRICS
from dgfreq.registry import CALLBACKS
from dgfreq.training.callbacks import Callback

TINY = "train", "--plugin", PLUGIN, "--dataset", "Tiny"
SMALL = {"pretrained": False, "image_size": 32, "batch_size": 4, "lr": 0.003}


@pytest.fixture(scope="module")
def trained(unpack, tmp_path_factory):
    """A run on the user's own folder of real images, tested on all of its first domain."""
    root = tmp_path_factory.mktemp("trained")
    shutil.copytree(unpack("pacs_sample") / "PACS", root / "data")
    for folder in root.glob("data/*/house"):
        folder.rename(folder.with_name("Big House 家"))
    flags = "--dataset", "Folder", "--data_dir", root / "data", "--protocol", "paper", "--steps", 20
    hparams = SMALL | {"backbone": "test_resnet", "batch_size": 32, "lr": 0.05}
    cli("train", *flags, "--hparams", hparams, "--precision", "fp32", "--output_dir", root / "run")
    return root


def evaluate(call, run, folder, *flags):
    flags = "--data_dir", folder, "--format", "json", "--precision", "fp32", *flags
    return json.loads(call("evaluate", run, *flags))


@pytest.mark.slow
def test_export_without_room_gives_a_message_and_leaves_nothing(call, trained, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        message = call("export", trained / "run", "--output_dir", tmp_path / "out", status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "too large" in message and not (tmp_path / "out").exists()


def test_evaluate_gives_the_recorded_accuracy_and_matches_classes_by_name(call, trained, tmp_path):
    run, art = trained / "run", trained / "data" / "art_painting"
    whole = evaluate(call, run, trained / "data", "--checkpoint", "last")
    scores = whole["domains"]["art_painting"]
    assert scores["accuracy"] == pytest.approx(records(run)[-1]["env0_in_acc"])
    assert (whole["images"], len(scores["classes"])) == (560, 7)

    # Two of the classes, in another order and spelling, among stray files.
    shutil.copytree(art / "Big House 家", tmp_path / "some" / "big_house_家")
    shutil.copytree(art / "dog", tmp_path / "some" / "DOG")
    for name in (".DS_Store", "DOG/._a.jpg", "README.txt"):
        (tmp_path / "some" / name).touch()
    some = evaluate(call, run, tmp_path / "some", "--checkpoint", "last")
    assert some["classes"] == {name: scores["classes"][name] for name in ("Big House 家", "dog")}

    (tmp_path / "some" / "DOG").rename(tmp_path / "some" / "dogs")
    assert "Did you mean 'dog'" in call("evaluate", run, "--data_dir", tmp_path / "some", status=1)
    rest = evaluate(call, run, tmp_path / "some", "--skip_unknown_classes")
    assert rest["images"] == 20 and "dogs" in rest["notes"][0]
    shutil.copy(next(art.glob("dog/*")), tmp_path / "some")
    assert "in no class's folder" in call(
        "evaluate", run, "--data_dir", tmp_path / "some", status=1
    )


def logits_of(run, paths):
    transform = T.Compose([T.Resize((32, 32)), T.ToTensor()])
    images = torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])
    return dgfreq.load(run)(images).detach().double()


def test_some_of_a_models_classes_give_both_figures_each_named(call, trained, tmp_path):
    names = dgfreq.load(trained / "run").classes
    for name in ("dog", "guitar", "horse"):
        shutil.copytree(trained / "data" / "photo" / name, tmp_path / name)
    paths = sorted(tmp_path.glob("*/*"))
    labels = np.array([names.index(path.parent.name) for path in paths])
    logits, present = logits_of(trained / "run", paths), np.unique(labels)
    scores, predicted = evaluate(call, trained / "run", tmp_path), logits.argmax(1).numpy()
    assert scores["accuracy"] == pytest.approx(np.mean(predicted == labels), abs=0.02)
    f1 = f1_score(labels, predicted, labels=present, average="macro")
    assert scores["macro_f1"] == pytest.approx(f1, abs=0.02)
    nll = log_loss(labels, logits.softmax(1), labels=range(7))
    assert scores["nll"] == pytest.approx(nll, abs=0.01)
    narrowed = np.mean(present[logits[:, present].argmax(1)] == labels)
    assert scores["among_present_classes"]["accuracy"] == pytest.approx(narrowed, abs=0.02)
    assert narrowed > scores["accuracy"] + 0.05 and scores.keys() >= set(METRICS.names())
    text = call("evaluate", trained / "run", "--data_dir", tmp_path)
    assert "Among all 7 classes" in text and "Among the 3 present" in text


@pytest.mark.slow
def test_a_map_gives_coarser_numbered_or_renamed_folders_their_classes(call, trained, tmp_path):
    run, names = trained / "run", dgfreq.load(trained / "run").classes
    for domain, spelling in (("photo", "hound"), ("sketch", "dog")):
        for label, name in enumerate(names):
            source = trained / "data" / domain / name
            shutil.copytree(source, tmp_path / "plain" / domain / name)
            shutil.copytree(source, tmp_path / "numbered" / domain / str(label))
            shutil.copytree(source, tmp_path / "renamed" / domain / name.replace("dog", spelling))
    expected = evaluate(call, run, tmp_path / "plain")
    flags = "--data_dir", tmp_path / "numbered", "--skip_unknown_classes"
    message = call("evaluate", run, *flags, status=1)
    assert "--class_map numbers" in message and "--skip_unknown_classes" not in message
    numbered = evaluate(call, run, tmp_path / "numbered", "--class_map", "numbers")
    assert numbered == expected

    (file := tmp_path / "map.toml").write_text('Hound = "dog"')
    renamed = evaluate(call, run, tmp_path / "renamed", "--class_map", file)
    assert renamed["classes"] == expected["classes"]
    assert renamed["worst_group"] == expected["worst_group"]

    animals = [names.index(name) for name in ("dog", "elephant", "giraffe", "horse")]
    for folder, name in (("animal", "horse"), ("guitar", "guitar")):
        shutil.copytree(trained / "data" / "photo" / name, tmp_path / "coarse" / folder)
    file.write_text(f'animal = ["dog", "Elephant", {animals[2]}, "horse"]')
    scores = evaluate(call, run, tmp_path / "coarse", "--class_map", file)
    probabilities = logits_of(run, sorted(tmp_path.glob("coarse/*/*"))).softmax(1)
    animal, guitar = probabilities[:, animals], probabilities[:, names.index("guitar")]
    nll = -torch.cat([animal.sum(1)[:20], guitar[20:]]).log().mean().item()
    assert scores["nll"] == pytest.approx(nll, abs=0.01) and scores["model_classes"] == 4
    hits = (animal.mean(1) > guitar) == (torch.arange(40) < 20)
    accuracy = scores["among_present_classes"]["accuracy"]
    assert accuracy == pytest.approx(hits.numpy().mean(), abs=0.03)
    for text, cause in {
        'animal = ["dog", "guitar"]': "both stand for",
        'animal = "dgo"': "Did you mean 'dog'",
        "animal = 7": "from 0 to 6",
        "animal = []": "one class",
        'animal = "dog"\nAnimal = "horse"': "one class",
        "animal: dog": "not valid TOML",
    }.items():
        file.write_text(text)
        flags = "--data_dir", tmp_path / "coarse", "--class_map", file
        assert cause in call("evaluate", run, *flags, status=1)


def test_numbered_domains_are_not_taken_for_numbered_classes(call, trained, tmp_path):
    run, names = trained / "run", dgfreq.load(trained / "run").classes
    for number, domain in enumerate(("photo", "sketch")):
        for label in range(3):
            source = trained / "data" / domain / names[label]
            shutil.copytree(source, tmp_path / "named" / domain / str(label))
            shutil.copytree(source, tmp_path / "numbered" / str(number) / str(label))
    named, numbered = (
        evaluate(call, run, tmp_path / folder, "--classes", *range(7))
        for folder in ("named", "numbered")
    )
    assert named["classes"] == numbered["classes"] and list(numbered["domains"]) == ["0", "1"]


def test_a_table_is_scored_by_its_splits_and_groups(call, trained, tmp_path):
    paths = sorted(trained.glob("data/photo/*/*"))
    table = pd.DataFrame({"path": paths, "label": [path.parent.name for path in paths]})
    table = table.assign(domain="photo", split=["train", "test"] * 70, group=list("abcdefg") * 20)
    table.to_csv(file := tmp_path / "table.csv", index=False)
    scores = evaluate(call, trained / "run", file, "--predictions", tmp_path / "p.csv")
    predicted = pd.read_csv(tmp_path / "p.csv").set_index("path")["predicted"]
    hits = table["label"] == predicted[list(map(str, paths))].to_numpy()
    assert scores["worst_group"] == pytest.approx(hits.groupby(table["group"]).mean().min())
    by_split = {name: part["accuracy"] for name, part in scores["splits"].items()}
    assert by_split == pytest.approx(hits.groupby(table["split"]).mean().to_dict())


def test_an_export_in_a_runs_folder_hides_no_checkpoint(call, trained, tmp_path):
    run, folder = shutil.copytree(trained / "run", tmp_path / "run"), trained / "data" / "sketch"
    contents = torch.load(run / "last.pt", weights_only=True)
    contents["weights"]["network.classifier.bias"][0] = 1e3
    torch.save(contents | {"reference_output": None}, run / "step0.pt")
    call("export", run, "--output_dir", run)
    assert evaluate(call, run, folder, "--checkpoint", "step0")["accuracy"] == 1 / 7
    exported = evaluate(call, run / "model.safetensors", folder)
    assert exported["nll"] == pytest.approx(evaluate(call, run, folder)["nll"], 1e-3)
    flags = run / "last.pt", "--checkpoint", "step0"
    assert "is not one" in call("evaluate", *flags, "--data_dir", folder, status=1)
    assert "is not one" in call("export", *flags, "--output_dir", tmp_path / "out", status=1)


def test_unlabelled_images_get_the_predictions_of_plain_timm(call, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = trained / "data" / "photo" / "dog"
    call("evaluate", trained / "run", "--data_dir", folder, "--precision", "fp32")
    table = pd.read_csv("predictions.csv")
    assert "exists already" in call("evaluate", trained / "run", "--data_dir", folder, status=1)

    call("export", trained / "run", "--output_dir", "out")
    assert "already" in call("export", trained / "run", "--output_dir", "out", status=1)
    model = timm.create_model("local-dir:out", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images = torch.stack([transform(Image.open(folder / name)) for name in table["path"]])
    confidence, labels = model(images).softmax(1).max(1)
    assert table["confidence"].tolist() == pytest.approx(confidence.tolist(), abs=0.01)
    names = np.array(model.pretrained_cfg["label_names"])
    assert "Big House 家" in names and np.mean(names[labels] == table["predicted"]) >= 0.95


def test_a_checkpoint_without_names_takes_them_from_its_data(call, trained, tmp_path):
    run = shutil.copytree(trained / "run", tmp_path / "run")
    contents = torch.load(run / "selected.pt", weights_only=True)
    del contents["classes"]
    torch.save(contents, run / "selected.pt")
    folder = trained / "data" / "sketch"
    assert evaluate(call, run, folder) == evaluate(call, trained / "run", folder)
    (run / "results.jsonl").unlink()
    assert "--classes" in call("evaluate", run, "--data_dir", folder, status=1)


@pytest.mark.parametrize(
    "hparams",
    [
        {"backbone": "test_vit", "trainable": "lora", "normalization": "half"},
        {"backbone": "test_efficientnet", "normalization": "cifar"},
        {"backbone": "test_convnext"},
    ],
    ids=str,
)
@pytest.mark.slow
def test_export_gives_the_same_logits(call, tmp_path, hparams):
    call(*TINY, "--hparams", SMALL | hparams, "--output_dir", tmp_path / "run")
    call("export", tmp_path / "run", "--checkpoint", "last", "--output_dir", tmp_path / "out")
    plain = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True).eval()
    mean, std = (torch.tensor(plain.pretrained_cfg[k])[:, None, None] for k in ("mean", "std"))
    images = torch.rand(5, 3, 32, 32)
    expected = dgfreq.load(tmp_path / "run", "last")(images)
    torch.testing.assert_close(plain((images - mean) / std), expected, atol=1e-4, rtol=1e-4)
    assert plain.pretrained_cfg["label_names"] == ["dark", "light"]


@pytest.mark.parametrize(
    ("hparams", "body", "message"),
    [
        ({"backbone": "convnet"}, "", "not one of timm's"),
        ({"nonlinear_classifier": True}, "", "several layers"),
        ({}, "def predict(self, x):\n    return self.network(x.flip(3))", "code of its own"),
    ],
)
@pytest.mark.slow
def test_what_timm_cannot_express_is_refused(call, tmp_path, hparams, body, message):
    flags = "--hparams", SMALL | {"backbone": "test_resnet"} | hparams, "--steps", 1
    if body:
        flags += "--algorithm", "Mirrored", *write_plugin(tmp_path / "m.py", "Mirrored", body)
    call(*TINY, *flags, "--output_dir", tmp_path / "run")
    assert message in call("export", tmp_path / "run", "--output_dir", tmp_path / "out", status=1)
    assert not (tmp_path / "out").exists()


def test_the_cache_is_listed_and_cleared_by_dataset(call, trained, tmp_path, monkeypatch):
    monkeypatch.setenv("DGFREQ_CACHE", str(tmp_path))
    (tmp_path / "mine").mkdir()
    for domain in ("photo", "sketch"):
        evaluate(call, trained / "run", trained / "data" / domain)
    assert "photo" in (listed := call("cache", "list")) and "20.6 MB" in listed
    monkeypatch.setattr(sys, "stdin", None)
    assert "Nothing was deleted" in call("cache", "clear", "photo", status=1)
    assert "Did you mean 'photo'" in call("cache", "clear", "foto", status=1)
    call("cache", "clear", "Photo", "--skip_confirmation")
    assert "photo" not in (listed := call("cache", "list")) and "sketch" in listed
    call("cache", "clear", "--skip_confirmation")
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


def test_a_resumed_run_continues_its_curves_and_logging_changes_nothing(
    call, tmp_path, monkeypatch
):
    flags = *TINY, "--hparams", {"backbone": "convnet", "batch_size": 4}, "--output_dir"
    call(*flags, tmp_path / "plain")
    stop_at(monkeypatch, 3)
    call(*flags, tmp_path / "logged", "--tensorboard", status=130)
    call(*flags, tmp_path / "logged", "--tensorboard")
    assert_same_run(tmp_path / "plain", tmp_path / "logged")
    (folder,) = (tmp_path / "logged" / "tensorboard").iterdir()
    assert folder.name == "ERM on Tiny, target a, seed 0, draw 0"
    events, recorded = EventAccumulator(str(folder)).Reload(), records(tmp_path / "plain")
    losses = events.Scalars("train/loss")
    assert [event.step for event in losses] == list(range(6))
    assert (losses[3].value + losses[4].value) / 2 == pytest.approx(recorded[2]["loss"])
    accuracies = {event.step: event.value for event in events.Scalars("eval/a_in_acc")}
    assert accuracies == pytest.approx({line["step"]: line["env0_in_acc"] for line in recorded})


def test_a_failing_callback_is_dropped(call, tmp_path, monkeypatch):
    class Offline(Callback):
        def log(self, step, values):
            raise ConnectionError("no network")

    monkeypatch.setattr(CALLBACKS, "_classes", {"Offline": Offline})
    out = call(*TINY, "--hparams", {"backbone": "convnet"}, "--output_dir", tmp_path)
    assert out.count("Offline failed") == 1 and (tmp_path / "done").exists()


@pytest.mark.slow
def test_a_plugins_callback_is_called_in_a_sweep_and_is_no_part_of_the_experiment(call, tmp_path):
    (plugin := tmp_path / "logger.py").write_text(
        "from dgfreq.registry import CALLBACKS\n"
        "from dgfreq.training.callbacks import Callback\n"
        "@CALLBACKS.register\n"
        "class ToFile(Callback):\n"
        "    def log(self, step, values):\n"
        "        print(step, *values, file=(self.folder / 'calls').open('a'))\n"
    )
    flags = "sweep", "launch", "--plugin", PLUGIN, "--datasets", "Tiny", "--algorithms", "ERM"
    flags += *"--n_hparams 1 --test_envs 0 --single_test_envs --output_dir".split(), tmp_path / "s"
    flags += "--hparams", {"backbone": "convnet"}
    call(*flags, "--n_trials", 1)
    assert "1 done" in call(*flags, "--n_trials", 2, "--plugin", plugin, "--tensorboard")
    (calls,) = (tmp_path / "s").glob("*/calls")
    assert "1 train/loss" in calls.read_text() and (calls.parent / "tensorboard").exists()
