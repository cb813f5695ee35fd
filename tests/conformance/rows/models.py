"""Rows about the model."""

from collections import deque

import torch
import torch.nn.functional as F
from mmengine.dataset import DefaultSampler
from mmengine.hooks import EMAHook
from mmengine.model import BaseModel, ExponentialMovingAverage
from torch import nn
from torch.utils.data import DataLoader

from tests.conformance.job import Job, OwnLossJob, mlp, sgd
from tests.conformance.loop import SEED
from tests.conformance.samples import BATCH_SIZE, CLASSES, FEATURES


def noisy_mlp():
    return nn.Sequential(
        nn.Linear(FEATURES, 8, bias=False),
        nn.BatchNorm1d(8, eps=0.1),  # or the last batch, of two, magnifies rounding errors
        nn.Tanh(),
        nn.Dropout(0.3),
        nn.Linear(8, CLASSES),
    )


class DropoutAndBatchNorm(Job):
    """The first example of any tutorial, with shuffling."""

    def build_model(self):
        return noisy_mlp()


class EngineClassifier(BaseModel):
    def __init__(self):
        super().__init__()
        self.net = noisy_mlp()

    def forward(self, inputs, labels, mode='tensor'):
        scores = self.net(inputs)
        if mode == 'loss':
            return {'loss': F.cross_entropy(scores, labels)}
        if mode == 'predict':
            return [{'pred_score': s, 'gt_label': y} for s, y in zip(scores, labels, strict=True)]
        return scores


class BaseModelWithEma(Job):
    """mmengine's own way. By hand it follows mmengine too: all batches weigh the same, and the
    average moves after each one."""

    def __init__(self, device):
        super().__init__(device)
        self.hook, self.average = EMAHook(momentum=0.2), None

    def build_model(self):
        return EngineClassifier()

    def build_loss(self):
        return None

    def build_loader(self, split):
        dataset = self.build_dataset(split)
        if split == 'val':
            return DataLoader(dataset, BATCH_SIZE)
        return DataLoader(dataset, BATCH_SIZE, sampler=DefaultSampler(dataset, seed=SEED))

    def user_state(self):
        return (self.average or self.hook.ema_model).state_dict()

    def config(self):
        def loader(split):
            return dict(
                dataset=self.build_dataset(split),
                batch_size=BATCH_SIZE,
                sampler=dict(type='DefaultSampler', shuffle=split == 'train'),
                collate_fn=dict(type='default_collate'),
            )

        loaders = dict(train_dataloader=loader('train'), val_dataloader=loader('val'))
        return dict(super().config(), **loaders, val_cfg={}, custom_hooks=[self.hook])

    def prediction_in(self, line):
        return line['pred']['pred_score']

    def build_optimizers(self):
        self.average = ExponentialMovingAverage(self.model, momentum=0.2)
        return super().build_optimizers()

    def predict(self, batch):
        return self.model(*batch)

    def compute_loss(self, batch):
        return None  # a BaseModel's validation has none

    def before_epoch(self, epoch):
        self.train_loader.sampler.set_epoch(epoch)

    def step(self, loop, batch):
        loop.update(self.model(*batch, mode='loss')['loss'], weight=1)
        self.average.update_parameters(self.model)


class GeneratorAndDiscriminator(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator, self.discriminator = mlp(FEATURES), mlp(1)

    def forward(self, real, labels):
        logits = self.discriminator(real)
        return {'loss': F.softplus(-logits).mean(), 'logits': logits}

    def fake(self, like):
        return self.generator(torch.randn_like(like))

    def discriminator_loss(self, real, fake):
        judge = self.discriminator
        return F.softplus(-judge(real)).mean() + F.softplus(judge(fake.detach())).mean()

    def generator_loss(self, fake):
        return F.softplus(-self.discriminator(fake)).mean()


def gan_step(step, batch):
    real, model = batch[0], step.model
    fake = model.fake(real)
    loss_d = model.discriminator_loss(real, fake)
    step.update(loss_d, 'discriminator', weight=len(real))
    loss_g = model.generator_loss(fake)
    step.update(loss_g, 'generator', weight=len(real))
    return {'loss_d': loss_d, 'loss_g': loss_g}


class Gan(OwnLossJob):
    """Two optimizers, and a step that draws noise."""

    def build_model(self):
        return GeneratorAndDiscriminator()

    def config(self):
        config = super().config()
        optimizers = dict.fromkeys(('generator', 'discriminator'), config['optim_wrapper'])
        return dict(config, optim_wrapper=optimizers, custom_step=gan_step, val_evaluator=None)

    def accumulating(self, optim_wrapper, batches):
        return {name: dict(one, accumulative_counts=batches) for name, one in optim_wrapper.items()}

    def build_optimizers(self):
        return [sgd(self.model.generator.parameters()), sgd(self.model.discriminator.parameters())]

    def metrics(self, predictions, targets):
        return {}

    def step(self, loop, batch):
        real, (for_generator, for_discriminator) = batch[0], loop.optimizers
        fake = self.model.fake(real)
        loop.update(self.model.discriminator_loss(real, fake), len(real), for_discriminator)
        loop.update(self.model.generator_loss(fake), len(real), for_generator)


class Contrastive(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.queue = mlp(), deque(maxlen=3)

    def forward(self, inputs, labels):
        logits = self.encoder(inputs)
        loss, keys = F.cross_entropy(logits, labels), F.normalize(logits, dim=1)
        if self.training:
            if self.queue:
                loss = loss + (keys @ torch.cat(list(self.queue)).T).logsumexp(1).mean()
            self.queue.append(keys.detach())
        return {'loss': loss, 'logits': logits}


class QueueOfNegatives(OwnLossJob):
    """As in MoCo, the model keeps the keys of its last batches. Here they are in a deque."""

    def build_model(self):
        return Contrastive()

    def user_state(self):
        return {'queue': torch.cat(list(self.model.queue))}


class Distillation(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = mlp(), noisy_mlp().eval()

    def forward(self, inputs, labels):
        with torch.no_grad():
            soft_labels = self.teacher(inputs).softmax(1)
        logits = self.student(inputs)
        return {'loss': F.cross_entropy(logits, soft_labels), 'logits': logits}


class FrozenTeacher(OwnLossJob):
    """The teacher is in eval mode, and needs no gradient."""

    def build_model(self):
        model = Distillation()
        model.teacher.requires_grad_(False)
        return model

    def train_mode(self):
        self.model.student.train()


class NoGradTeacher(FrozenTeacher):
    """The teacher is in eval mode, and only `torch.no_grad` keeps it fixed."""

    def build_model(self):
        return Distillation()

    def config(self):
        return dict(super().config(), find_unused_parameters=True)


class SelfTraining(nn.Module):
    def __init__(self):
        super().__init__()
        activations = [nn.Tanh() for _ in range(16)]  # to take more memory than the weights
        self.net = nn.Sequential(nn.Linear(FEATURES, 64), *activations, nn.Linear(64, CLASSES))

    def forward(self, inputs, labels):
        guesses = self.net(0.9 * inputs).detach().softmax(1)
        logits = self.net(inputs)
        loss = F.cross_entropy(logits, labels) + F.cross_entropy(logits, guesses)
        return {'loss': loss, 'logits': logits}


class PseudoLabels(OwnLossJob):
    """One pass is detached, so torch frees its graph before the next begins."""

    def build_model(self):
        return SelfTraining()

    def build_loader(self, split):
        """All training batches are full, so that any step can set the peak of memory."""
        return DataLoader(self.build_dataset(split), batch_size=5, shuffle=split == 'train')
