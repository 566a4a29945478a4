"""DANN, MLDG and Fish as plugins, with nothing but what docs/adding-a-method.md describes."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from dgfreq.algorithms import Algorithm
from dgfreq.hparams import Fixed
from dgfreq.registry import ALGORITHMS


def adam(method, module, **settings):
    usual = {name: method.hparams[name] for name in ("lr", "weight_decay")}
    return torch.optim.Adam(module.parameters(), **usual | settings)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@ALGORITHMS.register
class GuideDANN(Algorithm):
    HPARAMS = Algorithm.HPARAMS | {"lambda": Fixed(default=1.0)}

    def build(self):
        super().build()
        first = nn.Linear(self.network.featurizer.n_outputs, 256)
        hidden, last = nn.Linear(256, 256), nn.Linear(256, self.num_domains)
        self.critic = nn.Sequential(first, nn.ReLU(), hidden, nn.ReLU(), last)
        self.players = [adam(self, part, betas=(0.5, 0.9)) for part in (self.network, self.critic)]

    def update(self, minibatches, unlabeled=None):
        images, labels = map(torch.cat, zip(*minibatches, strict=True))
        domains = torch.cat([torch.full_like(y, i) for i, (_, y) in enumerate(minibatches)])
        features, turn = self.network.featurizer(images), self.steps % 2
        loss = F.cross_entropy(self.critic(features), domains)
        if turn == 0:
            class_loss = F.cross_entropy(self.network.classifier(features), labels)
            loss = class_loss - self.hparams["lambda"] * loss
        descend(self.players[turn], loss)
        return {("gen_loss", "disc_loss")[turn]: loss.item()}


@ALGORITHMS.register
class GuideMLDG(Algorithm):
    HPARAMS = Algorithm.HPARAMS | {"mldg_beta": Fixed(default=1.0)}

    def update(self, minibatches, unlabeled=None):
        *meta_train, meta_test = (minibatches[i] for i in torch.randperm(len(minibatches)))
        total, gradients = 0.0, []
        self.optimizer.zero_grad()
        for images, labels in meta_train:
            clone = copy.deepcopy(self.network)
            first = F.cross_entropy(clone(images), labels)
            descend(adam(self, clone), first)
            second = self.hparams["mldg_beta"] * F.cross_entropy(clone(meta_test[0]), meta_test[1])
            second.backward()
            total += first.item() + second.item()
            gradients.append([parameter.grad for parameter in clone.parameters()])
        for parameter, *parts in zip(self.network.parameters(), *gradients, strict=True):
            parameter.grad = sum(parts) / len(minibatches)
        self.optimizer.step()
        return {"loss": total / len(minibatches)}


@ALGORITHMS.register
class GuideFish(Algorithm):
    HPARAMS = Algorithm.HPARAMS | {"meta_lr": Fixed(default=0.5)}
    TRAINING_ONLY = ("inner",)

    def build(self):
        super().build()
        self.inner = copy.deepcopy(self.network)
        self.inner_optimizer = adam(self, self.inner)

    def update(self, minibatches, unlabeled=None):
        self.inner.load_state_dict(self.network.state_dict())
        for images, labels in minibatches:
            descend(self.inner_optimizer, loss := F.cross_entropy(self.inner(images), labels))
        for name, weight in self.network.state_dict().items():
            if weight.is_floating_point():
                weight.lerp_(self.inner.state_dict()[name], self.hparams["meta_lr"])
        return {"loss": loss.item()}
