import json
import signal
import subprocess

import numpy as np
import pytest
import torch
from helpers import PLUGIN, assert_same_run, cli, command, records, results, wait_for
from PIL import Image

import dgfreq
from dgfreq import files
from dgfreq.errors import UserError
from dgfreq.hparams import Uniform, resolve
from dgfreq.spec import RunSpec, Site
from dgfreq.training import checkpoints, hardware
from dgfreq.training.schedule import Schedule
from dgfreq.training.settings import Settings
from dgfreq.training.splits import make_splits, seeded_split

TINY = ("--plugin", PLUGIN, "--dataset", "Tiny")


def settings(dataset="PACS", algorithm="ERM", protocol="domainbed", **fields):
    return Settings.of(RunSpec(dataset, algorithm, (0,), protocol, **fields), Site())


def test_domainbeds_known_split_and_draws():
    assert seeded_split(2048, 0.2, 0, 0)[0][:5].tolist() == [548, 677, 1997, 977, 1553]
    hparams = settings(hparams_seed=7, trial_seed=2).hparams
    drawn = [hparams[name] for name in ("lr", "weight_decay", "batch_size")]
    assert drawn == [4.451235671690321e-05, 7.61339855085641e-06, 22]


def test_draws_are_valid_plain_values_and_independent_of_other_names():
    for algorithm in dgfreq.algorithms.__all__:
        for seed in (
            range(1, 6) if algorithm not in ("Algorithm", "LinearProbe", "ZeroShot") else ()
        ):
            drawn = settings(algorithm=algorithm, hparams_seed=seed).hparams
            assert json.loads(json.dumps(drawn)) == drawn
            assert settings(algorithm=algorithm, hparams=drawn).hparams == drawn
            assert drawn["lr"] == settings(hparams_seed=seed).hparams["lr"]
    assert resolve({"x": Uniform(0, 1, default=0.5)}, {}) == {"x": 0.5}


def test_resnet18_means_resnet18():
    assert settings().hparams["backbone"] == "resnet50.ram_in1k"
    assert settings(hparams={"resnet18": True}).hparams["backbone"] == "resnet18"


@pytest.mark.parametrize(
    ("dataset", "expected"),
    [
        ("DigitsDG", ("convnet", False, 50, 64, 0.05, False, 1.0, 0.1, 5)),
        ("PACS", ("resnet18", True, 50, 64, 0.001, True, 1.0, 0.5, 5)),
        ("OfficeHome", ("resnet18", True, 50, 64, 0.001, True, 0.2, 0.5, 5)),
        ("CIFAR100", ("cifar_resnet18", False, 200, 128, 0.1, True, 1.0, 0.1, 0)),
    ],
)
def test_the_papers_recipes(dataset, expected):
    names = "backbone pretrained epochs batch_size lr nesterov mix_eta phama_beta ramp_epochs"
    hparams = settings(dataset, "PhaMa", "paper").hparams
    assert tuple(hparams[name] for name in names.split()) == expected


@pytest.mark.parametrize("protocol", ["domainbed", "paper"])
def test_batches_come_only_from_the_sources_training_splits(protocol):
    chosen = settings("MiniDigits", protocol=protocol)
    data = chosen.dataset.load()
    splits = make_splits(chosen.spec, chosen.dataset, data)
    schedule, rng = Schedule(chosen, splits, data.labels), np.random.default_rng(0)
    epoch = [
        np.concatenate(schedule.batch(step, rng)) for step in range(int(schedule.steps_per_epoch))
    ]
    assert set(np.concatenate(epoch)) <= set(np.concatenate(splits.inside[1:]))
    assert not set(np.concatenate(splits.inside)) & set(np.concatenate(splits.outside))
    if protocol == "paper":
        assert len(set(np.concatenate(epoch))) == 64 * len(epoch)
        assert len(splits.inside[0]) == data.domain_sizes[0]
    else:
        assert [len(rows) for rows in schedule.batch(0, rng)] == [16, 16, 16]


@pytest.mark.slow
def test_records_and_the_selected_checkpoint_on_real_images(call, unpack, tmp_path):
    digits = unpack("digits") / "digits"
    hparams = {"image_size": 32, "backbone": "convnet", "batch_size": 8}
    flags = ("--steps", 41, "--checkpoint_freq", 10, "--precision", "fp32", "--hparams", hparams)
    call(
        *"train --dataset Folder --data_dir".split(),
        digits,
        "--test_envs",
        2,
        *flags,
        "--output_dir",
        tmp_path,
    )
    found = records(tmp_path)
    assert [r["step"] for r in found] == [0, 10, 20, 30, 40]
    assert ["env0_in_acc" in r for r in found] == [False] * 4 + [True]
    assert {p.name for p in tmp_path.glob("*.pt")} == {"last.pt", "selected.pt"}
    best = max(found, key=lambda r: r["env0_out_acc"] + r["env1_out_acc"])

    # The same accuracy from the files, with Pillow's resize and NumPy's shuffle.
    paths = sorted(digits.glob("usps/*/*"))
    order = list(range(len(paths)))
    np.random.RandomState(dgfreq.hparams.seed_hash(0, 2)).shuffle(order)
    paths = [paths[i] for i in order[400:]]
    resized = [
        Image.open(p).convert("F").resize((32, 32), Image.Resampling.BILINEAR) for p in paths
    ]
    images = torch.from_numpy(np.stack(resized))[:, None].expand(-1, 3, -1, -1) / 255
    with torch.no_grad():
        predicted = dgfreq.load(tmp_path)(images).argmax(1).numpy()
    accuracy = np.mean(predicted == [int(path.parent.name) for path in paths])
    assert accuracy == pytest.approx(best["env2_in_acc"], abs=0.002)
    assert accuracy > 0.2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--algorithm", "PhaMA"), "Did you mean 'PhaMa'"),
        (("--dataset", "pacs"), "Did you mean 'PACS'"),
        (("--dataset", "PACS"), "needs --data_dir"),
        (("--dataset", "PACS", "--data_dir", "/no/such"), "dgfreq.download PACS"),
        (("--hparams", {"batchsize": 3}), "Did you mean 'batch_size'"),
        (("--hparams", {"lr": -1}), "lr must be above 0"),
        (("--hparams", {"swad": "yes"}), "true or false"),
        (("--hparams", {"image_size": 8}), "cannot take 8x8"),
        (("--hparams", {"backbone": "resnet81x"}), "Unknown backbone"),
        (("--hparams", "{lr: 1}"), "not valid JSON"),
        (("--test_envs", 4), "no domain 4"),
        (("--test_envs", 0, 1, 2, 3), "every domain"),
        (("--steps", 0), "--steps must be"),
        (("--holdout_fraction", 0.0001), "one side empty"),
        (("--protocol", "paper", "--hparams", {"batch_size": 5000}), "more than the"),
        (("--algorithm", "CDES"), "would be plain ERM"),
        (("--algorithm", "PhaMa", "--hparams", {"phama_stages": [3, 9]}), "phama_stages"),
        (("--device", "cuda:99"), "does not exist"),
        (("--plugin", "no_such_module"), "Cannot import"),
        (("--output_dir", "/proc/run"), "Cannot write"),
    ],
)
@pytest.mark.slow
def test_bad_input_gets_one_message_and_leaves_the_folder_usable(call, tmp_path, flags, message):
    status = 2 if message == "not valid JSON" else 1
    assert message in call("train", "--output_dir", tmp_path, *flags, status=status)
    assert not (tmp_path / "run.json").exists()


def test_a_batch_larger_than_its_split_trains(call, tmp_path):
    call("train", *TINY, "--steps", 1, "--hparams", {"batch_size": 100}, "--output_dir", tmp_path)
    assert (tmp_path / "done").exists()


@pytest.mark.slow
def test_another_command_is_refused_and_the_same_one_changes_nothing(call, tmp_path):
    call("train", *TINY, "--output_dir", tmp_path)
    before = records(tmp_path)
    assert "seed was 0, now 1" in call(
        "train", *TINY, "--seed", 1, "--output_dir", tmp_path, status=1
    )
    assert "already finished" in call("train", *TINY, "--output_dir", tmp_path)
    assert records(tmp_path) == before
    with files.lock_on(tmp_path):
        assert "Another process" in cli("train", *TINY, "--output_dir", tmp_path, status=1).stderr


@pytest.mark.parametrize(
    "extra",
    [
        ("--protocol", "paper", "--hparams", {"resnet_dropout": 0.5, "batch_size": 16}),
        ("--hparams", {"swad": True, "backbone": "resnet20", "batch_size": 2}),
    ],
)
@pytest.mark.slow
def test_dying_at_any_write_resumes_exactly(call, tmp_path, monkeypatch, extra):
    class Killed(BaseException):
        pass

    flags = ("train", *TINY, "--algorithm", "PhaMa", "--steps", 7, "--checkpoint_freq", 3, *extra)
    flags += ("--save_model_every_checkpoint", "--gradient_probe", 4)
    real, left = files.atomic, [1000]

    def mortal(path):
        left[0] -= 1
        if left[0] < 0:
            raise Killed
        return real(path)

    monkeypatch.setattr(files, "atomic", mortal)
    call(*flags, "--output_dir", tmp_path / "whole")
    writes = 1000 - left[0]
    assert writes > 12
    for survived in range(writes):
        folder, left[0] = tmp_path / str(survived), survived
        with pytest.raises(Killed):
            call(*flags, "--output_dir", folder)
        left[0] = 1000
        call(*flags, "--output_dir", folder)
        assert_same_run(tmp_path / "whole", folder)
        assert {p.name for p in folder.iterdir()} == {
            p.name for p in (tmp_path / "whole").iterdir()
        }
        spectra = [(f / "gradient_spectra.json").read_text() for f in (folder, tmp_path / "whole")]
        assert spectra[0] == spectra[1]


@pytest.mark.slow
def test_real_signals_resume_exactly(tmp_path, gate):
    flags = (*TINY, "--algorithm", "Gated", "--steps", 30, "--save_interval", 0.3)
    cli("train", *flags, "--output_dir", tmp_path / "whole")
    (gate / "closed").touch()
    for number, status in ((signal.SIGTERM, 130), (signal.SIGKILL, -9), (signal.SIGINT, 130)):
        process = subprocess.Popen(command("train", *flags, "--output_dir", tmp_path / "cut"))
        wait_for((gate / f"pid{process.pid}").exists)
        process.send_signal(number)
        assert process.wait() == status
    (gate / "closed").unlink()
    assert "Resuming" in cli("train", *flags, "--output_dir", tmp_path / "cut").stdout
    assert_same_run(tmp_path / "whole", tmp_path / "cut")


@pytest.mark.slow
def test_a_full_disk_leaves_the_previous_checkpoint_usable(tmp_path, gate):
    flags = (*TINY, "--algorithm", "Faulty", "--hparams", {"fault": "disk"}, "--output_dir")
    assert "File too large" in cli("train", *flags, tmp_path / "full", status=1).stderr
    assert checkpoints.read(tmp_path / "full" / "resume.pt")["trainer"]["step"] == 3
    (gate / "mended").touch()
    for name in ("full", "whole"):
        cli("train", *flags, tmp_path / name)
    assert_same_run(tmp_path / "whole", tmp_path / "full")


def test_running_out_of_memory_is_not_taken_for_a_damaged_file(tmp_path, monkeypatch):
    def full(*args, **kwargs):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    checkpoints.save([tmp_path / "last.pt"], {})
    monkeypatch.setattr(torch, "load", full)
    with pytest.raises(RuntimeError, match="allocate"):
        checkpoints.read(tmp_path / "last.pt")


def test_nan_stops_the_run_as_diverged(call, tmp_path, gate):
    flags = (
        "train",
        *TINY,
        *"--algorithm Faulty --hparams".split(),
        {"fault": "nan"},
        "--output_dir",
        tmp_path / "run",
    )
    for _ in range(2):
        assert "diverged: loss is nan at step 3" in call(*flags, status=1)
    assert not (tmp_path / "run" / "done").exists()


def test_the_probe_and_the_save_flags_do_not_change_a_run(call, tmp_path):
    flags = ("train", *TINY, "--algorithm", "MixStyle", "--hparams", {"backbone": "resnet20"})
    call(*flags, "--output_dir", tmp_path / "plain")
    call(*flags, "--gradient_probe", "--skip_model_save", "--output_dir", tmp_path / "probed")
    assert results(tmp_path / "plain") == results(tmp_path / "probed")
    assert not list((tmp_path / "probed").glob("*.pt"))


def test_damaged_and_hostile_checkpoints_are_refused(call, tmp_path):
    call("train", *TINY, "--output_dir", tmp_path)
    content = bytearray((tmp_path / "last.pt").read_bytes())
    content[len(content) // 2] ^= 1
    (tmp_path / "last.pt").write_bytes(content)

    class Hostile:
        def __reduce__(self):
            return open, (str(tmp_path / "planted"), "w")

    for name in ("selected.pt", "model.pkl"):
        torch.save(Hostile(), tmp_path / name)
    for name in ("last.pt", "selected.pt", "model.pkl"):
        with pytest.raises(UserError, match="damaged"):
            dgfreq.load(tmp_path / name)
    assert not (tmp_path / "planted").exists()


@pytest.mark.parametrize(("native", "expected"), [(True, "bf16"), (False, "fp32")])
def test_auto_precision_follows_the_hardware(monkeypatch, native, expected):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    assert hardware.choose_precision("auto", torch.device("cpu")) == expected
