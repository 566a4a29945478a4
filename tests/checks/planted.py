"""Methods with one bug each. The line that a finding must point at ends with `# here`."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from dgfreq.algorithms import ERM
from dgfreq.hparams import Fixed, Uniform
from dgfreq.registry import ALGORITHMS

UNSEEDED = np.random.default_rng(0)


class Planted(ERM):
    def __init_subclass__(cls):
        ALGORITHMS.register(cls)


class RunningLoss(Planted):
    running = 1.0

    def losses(self, images, labels):
        loss = super().losses(images, labels)["loss"]
        self.running = 0.5 * self.running + 0.5 * loss.item()  # here
        return {"loss": loss / self.running}


class LateCounter(Planted):
    def build(self):
        super().build()
        self.count = 0

    def losses(self, images, labels):
        self.count += 1  # here
        return super().losses(images.flip(3) if self.count > 500 else images, labels)


class SharedBank(Planted):
    bank = []  # noqa: RUF012

    def losses(self, images, labels):
        self.bank.append(images.mean().item())  # here
        return super().losses(images * np.mean(self.bank), labels)


class LostScheduler(Planted):
    def build(self):
        super().build()
        self.decay = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda n: 0.99**n)  # here

    def after_step(self):
        self.decay.step()


class GlobalGenerator(Planted):
    def losses(self, images, labels):
        return super().losses(images * UNSEEDED.uniform(0.9, 1), labels)


class UnsavedBias(Planted):
    def build(self):
        super().build()
        self.register_buffer("prior", torch.zeros(self.num_classes), persistent=False)

    def after_step(self):
        self.prior = self.network.classifier.bias.detach() * 10  # here

    def predict(self, images):
        return self.network(images) + (0 if self.training else self.prior)


class BatchMean(Planted):
    def predict(self, images):  # here
        return self.network(images - images.mean(0) + 0.5)


class Remembers(Planted):
    seen = 0

    def predict(self, images):  # here
        self.seen += not self.training
        return self.network(images) * max(1, self.seen)


class WrongSign(Planted):
    def losses(self, images, labels):
        return {"loss": -F.softmax(-self.network(images), 1).gather(1, labels[:, None]).mean()}


class UnusedHead(Planted):
    def build(self):
        super().build()
        self.projector = nn.Linear(3, 3)  # here


class ForgottenStep(Planted):
    def build(self):
        super().build()
        self.scale = nn.Parameter(torch.ones(()))  # here
        self.second = torch.optim.SGD([self.scale], 0.1)

    def losses(self, images, labels):
        return {"loss": F.cross_entropy(self.scale * self.network(images), labels)}


class UnreadValue(Planted):
    HPARAMS = ERM.HPARAMS | {"smoothing": Uniform(0, 0.2, default=0.1)}  # here


class DetachedPenalty(Planted):
    HPARAMS = ERM.HPARAMS | {"weight": Uniform(0, 1, default=0.1)}

    def losses(self, images, labels):
        logits = self.network(images)
        penalty = self.hparams["weight"] * logits.detach().square().mean()  # here
        return {"loss": F.cross_entropy(logits, labels) + penalty}


class HostNoise(Planted):
    def losses(self, images, labels):
        noise = 0.01 * torch.randn(images.shape)
        return super().losses(images + noise, labels)  # here


class HostAnchor(Planted):
    def build(self):
        super().build()
        self.anchor = self.network.classifier.weight.detach().clone()

    def losses(self, images, labels):
        gap = self.network.classifier.weight - self.anchor  # here
        return {"loss": super().losses(images, labels)["loss"] + gap.square().sum()}


class HostGenerator(Planted):
    def losses(self, images, labels):
        order = torch.randperm(len(images), generator=self.rng)  # here
        return super().losses(images[order], labels[order])


class ReadsWithNumPy(Planted):
    def losses(self, images, labels):
        return super().losses(images, labels) | {"most": labels.numpy().max()}  # here


class InsistsOnCUDA(Planted):
    def losses(self, images, labels):
        return super().losses(images.cuda(), labels)  # here


class Careful(Planted):
    """Sound, though it has all that the others get wrong."""

    HPARAMS = ERM.HPARAMS | {
        "noisy": Fixed(default=False),
        "noise": Uniform(0, 1, default=0.01),
        "late_weight": Uniform(0, 1, default=0.1),
        "note": Fixed(default="text"),
    }

    def build(self):
        super().build()
        self.register_buffer("weights", torch.ones(self.num_classes))
        self.table, self.late = torch.rand(3, 1, 1), nn.Linear(self.num_classes, 1)

    def losses(self, images, labels):
        if self.hparams["noisy"]:
            images = images + self.hparams["noise"] * torch.randn_like(images)
        draw = torch.from_numpy(self.host_rng.random(images.shape)).float().to(images.device)
        images = images + 0.01 * draw * self.table.to(images) * torch.rand(())
        order = torch.randperm(len(images))
        self.last = logits = self.network(images[order])
        loss = F.cross_entropy(logits, labels[order], self.weights)
        if self.steps > 1000:
            loss = loss + self.hparams["late_weight"] * self.late(logits).square().mean()
        return {"loss": loss, "most": labels.cpu().numpy().max()}
