"""What users of Lightning and the Trainer write out of habit gets an answer that helps."""

import pytest

from runner_pkg import ConfigError, Runner, load_config
from runner_pkg.builders.check import check_config
from tests import kit

ADAMW = dict(type='AdamW', lr=0.1)


def compute_metrics(predictions):
    return {}


@pytest.mark.parametrize(
    ('keys', 'cause'),
    [
        (dict(train_cfg=dict(max_epochs=1, max_iters=5)), 'not both'),
        (dict(val_evaluator=compute_metrics), r'compute_metrics must take \(preds, targets\)'),
        (dict(resume='checkpoint-16'), 'use load_from'),
        (
            dict(optim_wrapper=dict(optimizer=ADAMW, paramwise_cfg=dict(flat_decay_mult=0))),
            "flat_decay_mult multiplies the optimizer's weight_decay",
        ),
    ],
)
def test_it_is_refused_before_the_first_step(here, keys, cause):
    (here / 'checkpoint-16').mkdir()
    (here / 'checkpoint-16/model.safetensors').touch()
    with pytest.raises(ConfigError, match=cause):
        kit.train(kit.config('out', **keys), kit.crash_at(0))


@pytest.mark.parametrize(
    'keys',
    [
        dict(train_cfg=dict(max_epochs=3, val_interval=500)),
        dict(default_hooks=dict(checkpoint=dict(interval=500))),
    ],
)
def test_an_interval_that_was_meant_in_steps_gets_a_warning(keys):
    (warning,) = check_config(kit.config('out', **keys))
    assert 'interval=500 counts epochs, and the run has 3' in warning


def test_a_script_is_not_run_as_a_config(here):
    (here / 'script.py').write_text("open('ran', 'w').close()\nRunner(model=None).train()\n")
    with pytest.raises(ConfigError, match='line 2: it makes a Runner'):
        load_config('script.py')
    assert not (here / 'ran').exists()


def test_a_tied_weight_is_in_one_parameter_group(here):
    model = kit.net()
    model.again = model[0]
    wrapper = dict(optimizer=dict(ADAMW, weight_decay=0.1), paramwise_cfg=dict(bias_decay_mult=0))
    groups = Runner(model, 'out', optim_wrapper=wrapper).optim_wrapper.optimizer.param_groups
    assert sum(len(group['params']) for group in groups) == len(list(model.parameters()))
