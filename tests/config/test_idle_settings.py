"""A setting that does nothing is refused, and one that does something is not."""

import functools
import re
from pathlib import Path

import pytest
import torch
from mmengine.config import Config

from runner_pkg import ConfigError, Runner, load_config, registry
from tests import kit

BASE = """\
lr = 0.1
model = dict(type='tests.kit.net')
loss = dict(type='CrossEntropyLoss')
train_dataloader = dict(dataset=dict(type='tests.kit.Points'), batch_size=4)
optim_wrapper = dict(optimizer=dict(type='SGD', lr=lr, weight_decay=0.1))
train_cfg = dict(max_epochs=2)
"""
SCHEDULE = "param_scheduler = dict(type='torch.optim.lr_scheduler.%s)"
GROUPS = 'optim_wrapper = dict(paramwise_cfg=dict(norm_decay_mult=0, custom_keys={%s}))'


def complaints_of(child, *overrides, name='child.py'):
    Path('base.py').write_text(BASE)
    Path(name).write_text(("_base_ = 'base.py'\n" if name.endswith('.py') else '') + child)
    try:
        runner = Runner.from_cfg(load_config(name, overrides))
        runner._build_lazy_parts()
    except ConfigError as error:
        return [f'Refused: {error}']
    return re.findall('WARNING: (.*)', kit.log_of(runner))


@pytest.mark.parametrize(
    'child, expected, fixed',
    [
        ('amp = True', "reads 'amp'", "amp = True; optim_wrapper = dict(type='AmpOptimWrapper')"),
        (
            'max_epochs = 9',
            'Set train_cfg.max_epochs',
            'max_epochs = 9; train_cfg = dict(max_epochs=max_epochs - 1)',
        ),
        ("optimizer = dict(type='Adam')", 'Set optim_wrapper.optimizer', 'optimizer = None'),
        (
            'lr = 0.5',
            "'lr' changes nothing",
            'lr = 0.5; optim_wrapper = dict(optimizer=dict(lr=lr))',
        ),
        ('lr = [0.5]', "'lr' changes nothing", 'hparams = dict(lr=[0.5])'),
        (GROUPS % "'head': dict(lr_mult=2)", "no parameter has 'head'", GROUPS % "'4.': dict()"),
        (
            GROUPS % "'weight': dict(lr_mult=2)",
            "'weight' cancels norm_decay_mult for 1.weight",
            GROUPS % "'weight': dict(lr_mult=2), '1.weight': dict(lr_mult=2, decay_mult=0)",
        ),
        (
            "param_scheduler = dict(type='CosineAnnealingLR', T_max=50)",
            'T_max=50, but the run has 2 epochs',
            "param_scheduler = dict(type='CosineAnnealingLR', T_max=2)",
        ),
        (
            SCHEDULE % "LinearLR', total_iters=11, by_epoch=False",
            'the run has 10 updates',
            SCHEDULE % "LinearLR', total_iters=10, by_epoch=False",
        ),
        (
            SCHEDULE % "OneCycleLR', max_lr=1, epochs=2, steps_per_epoch=6",
            'Set total_steps=10',
            SCHEDULE % "OneCycleLR', max_lr=1, total_steps=10",
        ),
        (
            SCHEDULE % "ReduceLROnPlateau'",
            'add a val_dataloader',
            SCHEDULE % "ReduceLROnPlateau'" + '; val_dataloader = _base_.train_dataloader',
        ),
        (
            'gradient_accumulation_steps = 2',
            'Set optim_wrapper.accumulative_counts',
            'gradient_accumulation_steps = 2; optim_wrapper = dict(accumulative_counts=2)',
        ),
    ],
)
def test_it_is_reported_until_the_advice_is_taken(here, child, expected, fixed):
    (warning,) = complaints_of(child)
    does_something = 'the run has' in warning or 'cancels' in warning
    assert warning.startswith('Refused') != does_something
    assert expected in warning and complaints_of(fixed) == []


def test_an_openmmlab_config_may_have_such_settings(here):
    inherited = 'default_scope = None; max_epochs = 9; ' + GROUPS % "'head': dict(lr_mult=2)"
    assert complaints_of(inherited) == []


def test_a_shadow_that_the_command_line_sets_too_is_none(here):
    assert complaints_of('lr = 0.5', 'lr=0.5') == []


@pytest.mark.parametrize(
    'name, text',
    [
        ('a.yaml', '_base_: base.py\ntrain_cfg: {max_epochs: 1, max_epochs: 3}'),
        ('a.json', '{"_base_": "base.py", "train_cfg": {"max_epochs": 1, "max_epochs": 3}}'),
    ],
)
def test_a_key_that_is_given_twice_is_reported(here, name, text):
    (warning,) = complaints_of(text, name=name)
    assert warning.startswith('Refused') and f"{name}: 'max_epochs' is given twice" in warning


ALIASES = 'a0: &a0 [1]\n' + ''.join(
    f'a{n}: &a{n} [{", ".join([f"*a{n - 1}"] * 9)}]\n' for n in range(1, 12)
)


@pytest.mark.parametrize(
    'name, text, message',
    [
        ('a.yaml', 'a:\n\tb: 1', 'line 2: syntax error: YAML is indented with spaces'),
        ('a.json', '{\n// note\n"a": 1}', 'line 2: syntax error: JSON has no comments'),
        ('a.yaml', ALIASES, 'aliases expand to over 1,000,000'),
        ('a.yaml', 'a: &a [*a]', 'aliases expand to over 1,000,000'),
    ],
    ids=['tab', 'comment', 'aliases', 'loop'],
)
def test_a_file_is_refused_with_its_cause(here, name, text, message):
    Path(name).write_text(text)
    with pytest.raises(ConfigError, match=message):
        load_config(name)


def test_a_name_in_another_case_is_suggested(tmp_path):
    with pytest.raises(ConfigError, match="Did you mean 'Linear'"):
        Runner.from_cfg(kit.config(tmp_path, model=dict(type='LINEAR')))


class Holder(torch.nn.Module):
    def __init__(self, parts, options=None):
        super().__init__()
        self.parts, self.options = parts, options

    @classmethod
    def make(cls, **arguments):
        return cls(**arguments)


class Inheriting(Holder):
    pass


class Building(Holder):
    def __init__(self, parts: list[dict]):
        super().__init__([registry.MODELS.build(each) for each in parts])


class Undeclared(Building):
    def __init__(self, parts):
        super().__init__(parts)


def test_nested_parts_are_built_for_a_class_that_does_not_build_them(tmp_path):
    parts = [dict(type='torch.nn.ReLU'), dict(type='Dropout', p=0.1)]
    options = dict(type='linear', inner=dict(type=Holder, parts=parts[:1]))
    model = Runner(dict(type=Holder, parts=parts, options=options), tmp_path).model
    assert [type(each) for each in model.parts] == [torch.nn.ReLU, torch.nn.Dropout]
    assert model.options['type'] == 'linear' and model.options['inner'].parts[0].training
    assert (
        type(Runner(dict(type=Building, parts=parts[:1]), tmp_path).model.parts[0]) is torch.nn.ReLU
    )
    with pytest.raises(ConfigError, match='annotates those arguments as dict'):
        Runner(dict(type=Undeclared, parts=parts[:1]), tmp_path)
    with pytest.raises(ConfigError, match="model: cannot import 'torch.nn.ReLu'"):
        Runner(dict(type=Holder, parts=[dict(type='torch.nn.ReLu')]), tmp_path)


@pytest.mark.parametrize('kind', [Inheriting.make, functools.partial(Inheriting, options=3)])
def test_the_saved_config_runs_again(tmp_path, kind):
    first = Runner(dict(type=kind, parts=[]), tmp_path)
    again = Runner.from_cfg(load_config(Path(first.log_dir, 'config.py'))).model
    assert type(again) is Inheriting and again.options == first.model.options


def test_a_cell_that_registers_a_class_can_run_twice(monkeypatch):
    monkeypatch.setattr(registry.MODELS, '_module_dict', dict(registry.MODELS.module_dict))
    cell = '@MODELS.register_module()\nclass InCell: version = %d'
    for version in (1, 2):
        exec(cell % version, {'MODELS': registry.MODELS, '__name__': '__main__'})
    assert registry.MODELS.get('InCell').version == 2
    with pytest.raises(KeyError, match='already registered'):
        registry.MODELS.register_module('InCell', module=Holder)


def test_a_cycle_that_is_shorter_than_the_run_is_refused(here):
    (refusal,) = complaints_of(SCHEDULE % "OneCycleLR', max_lr=1, total_steps=9")
    assert refusal.startswith('Refused') and 'Set total_steps=10' in refusal


def test_class_weights_are_in_the_saved_config(tmp_path):
    weight = torch.tensor([0.1, 3, 1])
    first = Runner(kit.net(), tmp_path, loss=dict(type='CrossEntropyLoss', weight=weight))
    saved = load_config(Path(first.log_dir, 'config.py')).loss['weight']
    torch.testing.assert_close(saved, weight, rtol=0, atol=0)


def test_a_suffix_may_be_in_upper_case_in_a_base_too(here):
    Path('a.JSON').write_text('{"a": 1}')
    Path('b.Yaml').write_text('_base_: a.JSON\nb: 2')
    Path('c.PY').write_text("_base_ = 'b.Yaml'\nc = 3")
    assert load_config('c.PY').to_dict() == dict(a=1, b=2, c=3)


def test_a_variable_that_a_child_sets_together_with_its_key_is_no_mistake(here):
    assert complaints_of('lr = 0.5; optim_wrapper = dict(optimizer=dict(lr=0.5))') == []


def test_a_saved_config_whose_variable_differs_from_its_key_loads_back(here):
    Path('base.py').write_text(BASE.replace('lr=lr', 'lr=lr / 2'))
    edited = Config.fromfile('base.py')
    edited.optim_wrapper.optimizer.lr = 0.3
    for cfg in (load_config('base.py'), edited):
        saved = Path(Runner.from_cfg(cfg).log_dir, 'config.py')
        Path('copy.py').write_text(saved.read_text())
        saved.write_text(saved.read_text().partition('\n')[2])  # as 0.1.0 wrote it
        for path in (saved, 'copy.py'):
            assert Runner.from_cfg(load_config(path)).cfg.optim_wrapper == cfg.optim_wrapper
