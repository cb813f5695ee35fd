"""A small CNN with prototypes, random crops and an average. Its argument names one change."""

import copy
import sys

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

RIGHT = (
    *('cdist', 'expanded_square', 'row_by_row', 'channels_last', 'inplace_relu', 'fused_sgd'),
    *('foreach_average', 'cached_decoding', 'scaled_in_model', 'no_validation', 'two_threads'),
    *('unfolded', 'own_pooling', 'identity_removed'),
)
WRONG = (
    *('cached_crop', 'one_flip', 'lost_square', 'stays_in_eval', 'other_momentum', 'rare_average'),
    *('detached_prototypes', 'frozen_stem', 'stale_gradients', 'other_init', 'lost_smoothing'),
)
CHANGE = sys.argv[1] if sys.argv[1:] else ''


class Crops(Dataset):
    def __init__(self):
        self.pixels, self.decoded, self.crops = torch.randint(256, (96, 3, 20, 20)), {}, {}

    def __len__(self):
        return len(self.pixels)

    def decode(self, index):
        image = self.pixels[index].float()
        return image if CHANGE == 'scaled_in_model' else image / 255

    def __getitem__(self, index):
        image = self.decoded[index] if index in self.decoded else self.decode(index)
        if CHANGE == 'cached_decoding':
            self.decoded[index] = image
        top, left = torch.randint(5, (2,)).tolist()
        crop = image[:, top : top + 16, left : left + 16]
        return self.crops.setdefault(index, crop) if CHANGE == 'cached_crop' else crop, index % 10


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        momentum, layers = 0.01 if CHANGE == 'other_momentum' else 0.1, []
        for given in (3, 24, 24, 24):
            layers += [nn.Conv2d(given, 24, 3, padding=1), nn.BatchNorm2d(24, momentum=momentum)]
            layers.append(nn.ReLU(inplace=CHANGE == 'inplace_relu'))
            layers += [] if CHANGE == 'identity_removed' else [nn.Identity()]
        self.layers = nn.Sequential(*layers)
        self.prototypes = nn.Parameter(
            torch.randn(10, 24) * (0.31 if CHANGE == 'other_init' else 0.3)
        )

    def features(self, x):
        x = x / 255 if CHANGE == 'scaled_in_model' else x
        if CHANGE == 'unfolded':
            stem = self.layers[0]
            rows = stem.weight.flatten(1) @ functional.unfold(x, 3, padding=1) + stem.bias[:, None]
            x = self.layers[1:](rows.unflatten(2, x.shape[2:]))
        else:
            x = self.layers(x)
        if CHANGE == 'own_pooling':
            return x.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).amax((3, 5)).mean((2, 3))
        return functional.max_pool2d(x, 2).mean((2, 3))

    def forward(self, x):
        x = self.features(x)
        centres = self.prototypes.detach() if CHANGE == 'detached_prototypes' else self.prototypes
        if CHANGE in ('cdist', 'lost_square'):
            return -(torch.cdist(x, centres) ** (2 if CHANGE == 'cdist' else 1))
        if CHANGE == 'expanded_square':
            return 2 * x @ centres.T - x.square().sum(1, keepdim=True) - centres.square().sum(1)
        if CHANGE == 'row_by_row':
            return -torch.stack([(row - centres).square().sum(1) for row in x])
        return -(x[:, None] - centres).square().sum(-1)


@torch.no_grad()
def update_average(average, model, step):
    olds, news = list(average.parameters()), list(model.parameters())
    if CHANGE == 'foreach_average':
        torch._foreach_lerp_(olds, news, 0.01)
    elif CHANGE != 'rare_average' or step % 2:
        for old, new in zip(olds, news, strict=True):
            old.copy_(0.99 * old + 0.01 * new)


def main():
    torch.set_num_threads(2 if CHANGE == 'two_threads' else 1)
    data, model = Crops(), Net()
    if CHANGE == 'channels_last':
        model = model.to(memory_format=torch.channels_last)
    average = copy.deepcopy(model)
    model.layers[0].requires_grad_(CHANGE != 'frozen_stem')
    fused = CHANGE == 'fused_sgd' or None
    optimizer = torch.optim.SGD(model.parameters(), 0.02, 0.9, weight_decay=1e-4, fused=fused)
    for epoch in range(3):
        model.train(CHANGE != 'stays_in_eval' or not epoch)
        for step, (images, labels) in enumerate(DataLoader(data, 16, shuffle=True)):
            flips = torch.rand(len(images), 1, 1, 1) < 0.5
            images = torch.where(
                flips[0] if CHANGE == 'one_flip' else flips, images.flip(3), images
            )
            if CHANGE != 'stale_gradients' or step:
                optimizer.zero_grad()
            smoothing = 0 if CHANGE == 'lost_smoothing' else 0.01
            functional.cross_entropy(model(images), labels, label_smoothing=smoothing).backward()
            optimizer.step()
            update_average(average, model, step)
        if CHANGE != 'no_validation':
            with torch.no_grad():
                model.eval()(data.decode(slice(8)))


if __name__ == '__main__':
    main()
