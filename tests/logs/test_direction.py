import pytest

from runner_pkg.errors import ConfigError
from runner_pkg.logs.direction import rule_for

GREATER = (
    'accuracy/top1 top5 valTop1 coco/bbox_mAP_50 bboxmAP mAP50 AR@100 mIoU aAcc mDice f1 AUROC'
    ' lossy/accuracy/top1 lossless/psnr rougeL'
)
LESS = 'loss top1_error top5_err heatmap_loss dice_loss val/perplexity val_mse WER error/top1'


@pytest.mark.parametrize('names, rule', [(GREATER, 'greater'), (LESS, 'less')])
def test_a_name_implies_its_direction(names, rule):
    assert {name: rule_for(name, None) for name in names.split()} == dict.fromkeys(
        names.split(), rule
    )


@pytest.mark.parametrize(
    'name', ['score', 'heatmap_distance', 'stop_rate', 'power', 'loss/iou', 'lossy']
)
def test_an_unclear_name_needs_a_rule(name):
    with pytest.raises(ConfigError, match=f"higher '{name}' is better"):
        rule_for(name, None)
    assert rule_for(name, 'less') == 'less'


def test_the_users_lists_come_before_the_table():
    assert rule_for('loss_margin', None, greater_keys=['margin']) == 'greater'
