"""Algorithms that misbehave on purpose, and a tiny dataset, for the tests of runs and sweeps."""

import os
import resource
import signal
import time
from pathlib import Path

import numpy as np
import torch

from dgfreq.algorithms import ERM, PhaMa
from dgfreq.datasets import Data, Dataset, Domain
from dgfreq.hparams import Fixed
from dgfreq.registry import ALGORITHMS, DATASETS


@DATASETS.register
class Tiny(Dataset):
    INPUT_SHAPE = (3, 16, 16)
    FAMILY = "digits"
    RECIPE = "demo"
    N_STEPS = 6
    CHECKPOINT_FREQ = 2
    DOMAINS = tuple(map(Domain, "abc"))

    def load(self):
        rng = np.random.default_rng(0)
        labels = np.arange(40) % 2
        bright = 40 * labels[:, None, None, None]
        domains = [(rng.integers(0, 200, (40, 16, 16, 3)) + bright, labels) for _ in range(3)]
        return Data.from_arrays([(x.astype(np.uint8), y) for x, y in domains], ["dark", "light"])


@ALGORITHMS.register
class Gated(PhaMa):
    """Logs each start in $GATE. At step 3, the file `stop` there ends it, and `closed` slows it."""

    def update(self, minibatches, unlabeled=None):
        gate = Path(os.environ["GATE"])
        if self.steps == 0 and self.hparams["backbone"] != "resnet20":  # That is a launch's check.
            with (gate / "starts").open("a") as file:
                file.write(f"{os.environ.get('CUDA_VISIBLE_DEVICES')}\n")
        if self.steps == 3 and (gate / "stop").exists():
            os.kill(os.getpid(), signal.SIGTERM)
        if self.steps >= 3 and (gate / "closed").exists():
            (gate / f"pid{os.getpid()}").touch()
            time.sleep(0.5)
        return super().update(minibatches)


@ALGORITHMS.register
class Faulty(ERM):
    HPARAMS = ERM.HPARAMS | {"fault": Fixed(default="raise")}

    def losses(self, images, labels):
        losses, fault = super().losses(images, labels), self.hparams["fault"]
        if self.steps == 3 and not Path(os.environ.get("GATE", "."), "mended").exists():
            if fault == "nan":
                losses["loss"] = losses["loss"] * torch.nan
            elif fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            elif fault == "disk":  # From now on, writing more than this fails, as on a full disk.
                resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
            else:
                raise RuntimeError("planted fault")
        return losses
