import pytest
import torch
from torch import nn
from torch.utils.data import Subset

from runner_pkg.cli.trials.overlap import overlap_warning
from runner_pkg.cli.trials.smoke import smoke
from runner_pkg.config.text import RunConfig
from tests import kit


class Spare(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.spare = nn.Linear(2, 2)


def by_hand(prediction, target):
    return (prediction - target).square().mean()


def half_trained():
    model = kit.net()
    return dict(model=model, optim_wrapper=torch.optim.SGD(model[4].parameters(), lr=0.1))


POINTS = kit.Points(40, noisy=True)
REGRESSION = dict(model=nn.Linear(4, 1), val_evaluator=None)
MISTAKES = {
    '': dict,
    'No gradient reached spare.weight, spare.bias': lambda: dict(model=Spare()),
    'No optimizer holds 0.weight': half_trained,
    'A softmax comes before cross_entropy': lambda: dict(model=kit.net().append(nn.Softmax(1))),
    'l1_loss broadcasts the shapes (4, 1) and (4,)': lambda: dict(REGRESSION, loss=nn.L1Loss()),
    'test_smoke_warnings.py:19: sub broadcasts': lambda: dict(REGRESSION, loss=by_hand),
    '2 of the 8 validation samples are in the training set': lambda: dict(
        val_dataloader=dict(dataset=Subset(POINTS, range(18, 26)), batch_size=4)
    ),
}


@pytest.mark.filterwarnings('ignore:Using a target size')
@pytest.mark.parametrize('warning', MISTAKES)
def test_each_mistake_gets_its_warning_and_no_other(tmp_path, capsys, warning):
    cfg = kit.config(tmp_path)
    cfg['train_dataloader']['dataset'] = Subset(POINTS, range(20))
    cfg['val_dataloader']['dataset'] = Subset(POINTS, range(20, 28))
    smoke(RunConfig({**cfg, **MISTAKES[warning]()}, cfg_text=' '))
    warnings = [line for line in capsys.readouterr().out.splitlines() if 'WARNING' in line]
    assert len(warnings) == bool(warning) and warning in ''.join(warnings)


class Files(torch.utils.data.Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return torch.rand(8)


def test_overlap_is_seen_through_random_transforms_and_not_in_clips_of_one_file(tmp_path):
    paths = [tmp_path / f'{number}.png' for number in range(6)]
    for path in paths:
        path.touch()
    assert '3.png' in overlap_warning(Files(paths[:4]), Files(paths[3:]))
    assert overlap_warning(Files(paths[:3]), Files(paths[3:])) is None
    assert overlap_warning(Files(paths[:1] * 5), Files(paths[:1] * 2)) is None
    assert '20 of the 20' in overlap_warning(kit.Points(noisy=True), kit.Points())
