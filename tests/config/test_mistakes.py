import gzip
import json

import pytest
import yaml

from runner_pkg import ConfigError, load_config
from runner_pkg.cli import main
from tests import kit

BASE = """\
custom_imports = dict(imports=['tests.kit'])
rate = 0.1
unused = 3
model = dict(type='tests.kit.net')
loss = dict(type='CrossEntropyLoss')
train_dataloader = dict(dataset=dict(type='tests.kit.Points'), batch_size=4)
optim_wrapper = dict(optimizer=dict(type='SGD', lr=rate))
train_cfg = dict(by_epoch=True, max_epochs=1)
resume_from = None
"""


def run(here, capsys, extra='', *arguments):
    (here / 'run.py').write_text(BASE + extra + '\n')
    status = main(['train', 'run.py', *arguments])
    return status, capsys.readouterr()


MISTAKES = {
    "custom_hooks = [dict(type='ProfileHook')]": (
        "custom_hooks[0]: there is no hook 'ProfileHook'. Did you mean 'ProfilerHook'?"
    ),
    "default_hooks = dict(checkpoint=dict(type='CheckpointHook', intervall=1))": (
        'default_hooks.checkpoint: CheckpointHook has no argument '
        "'intervall'. Did you mean 'interval'?"
    ),
    'train_cfg = dict(max_epoch=2)': (
        "train_cfg: there is no 'max_epoch'. Did you mean 'max_epochs'?"
    ),
    'train_cfg = dict(by_epoch=True, max_iters=2)': (
        "train_cfg: by_epoch=True takes 'max_epochs', not 'max_iters'"
    ),
    'train_cfg = dict(max_epochs=1.5)': 'train_cfg: max_epochs must be a whole number',
    "default_hooks = dict(checkpoints=dict(type='CheckpointHook'))": (
        "default_hooks: there is no default hook 'checkpoints'. Did you mean 'checkpoint'?"
    ),
    "custom_hooks = dict(type='EMAHook')": 'custom_hooks: must be a list, not a dict',
    "custom_hooks = [dict(typ='EMAHook')]": "custom_hooks[0]: 'type' is missing. Is 'typ' meant",
    "custom_hooks = [dict(type='EMAHook', priority='HIHG')]": "Did you mean 'HIGH'?",
    "resume_from = 'x.pth'": "resume_from: nothing reads this key of mmcv 1.x. Use resume='",
    "param_scheduler = [dict(type='StepLR', stepsize=1)]": (
        'param_scheduler[0]: StepParamScheduler has no argument '
        "'stepsize'. Did you mean 'step_size'?"
    ),
    "optim_wrapper = dict(optimizer=dict(type='Adamw'))": (
        "optim_wrapper.optimizer: there is no optimizer 'Adamw'. Did you mean 'AdamW'?"
    ),
    (
        "optim_wrapper = dict(optimizer=dict(type='SGD', lr=-1))"
    ): 'optim_wrapper: Invalid learning rate',
    "model = dict(type='Sequential', init_cfg=None, layer=1)": 'model: ',
    (
        "model = dict(type='tests.kit.Wrapped'); loss = None; data_preprocessor = dict(type='X')"
    ): 'model',
    "val_evaluator = dict(type='Accuracy')": "val_evaluator needs 'val_dataloader'",
    (
        'train_dataloaders = train_dataloader; del train_dataloader'
    ): "Did you mean 'train_dataloader'?",
    'randomness = dict(seed=-1)': 'randomness.seed: -1 is not from 0',
    "loss = 'MSELoss'": "Write loss=dict(type='MSELoss')",
    "compile = dict(backend='eagre')": "Did you mean 'eager'?",
    "optim_wrapper['clip_grad'] = dict(maxnorm=1)": "Did you mean 'max_norm'?",
    'default_hooks = dict(checkpoint=dict(intervall=1))': "Did you mean 'interval'?",
    "default_hooks = dict(checkpoint=dict(published_keys='statedict'))": "mean 'state_dict'?",
    "default_hooks = dict(checkpoint=dict(filename_tmpl='{n}.pth'))": "needs one '{}'",
    "train_cfg['dynamic_intervals'] = [1, 2]": 'dynamic_intervals must be a list of',
    'randomness = dict(sed=1)': "randomness: there is no 'sed'. Did you mean 'seed'?",
    "max_time = 'soon'": "max_time: 'soon' is no duration",
    "device = 'cuda:99'": 'device: cuda:99 was asked for',
    'model = dict(': 'line 10: syntax error',
    'x = missing_name': "line 10: NameError: name 'missing_name'",
    "_base_ = 'gone.py'": '_base_: FileNotFoundError',
    "custom_imports = dict(imports=['needs'])": (
        "cannot import 'needs': ModuleNotFoundError: No module named 'absent_library'"
    ),
    "default_scope = 'absent_scope'": "default_scope: cannot import 'absent_scope'",
}
OVERRIDES = {
    'max_epochs=5': "nothing reads 'max_epochs'. Did you mean 'train_cfg.max_epochs'?",
    'unused=5': "nothing reads 'unused'",
    'train_cfg.max_epochs': 'write it as key=value',
    'optim_wrapper.optimizer.lr=0,01': 'a number takes a point, not a comma: 0.01',
    'optim_wrapper.optimizer.lr=1,5': 'lr is a number',
    'train_dataloader.shuffle=no': 'shuffle must be True or False',
    'rate=fast': 'rate is a number',
    'train_dataloader.num_worker=2': "Did you mean 'num_workers'?",
    'custom_hooks.0.interval=2': "there is no list 'custom_hooks'",
}


@pytest.mark.parametrize(
    'extra, arguments, message',
    [(text, [], message) for text, message in MISTAKES.items()]
    + [('', ['--cfg-options', text], message) for text, message in OVERRIDES.items()],
)
def test_a_mistake_gets_one_line_with_its_place(here, capsys, extra, arguments, message):
    (here / 'needs.py').write_text('import absent_library\n')
    status, output = run(here, capsys, extra, *arguments)
    assert message in output.err and 'run.py' in output.err
    assert (status, output.err.count('\n'), kit.records(here / 'work_dirs/run')) == (2, 1, [])


def test_a_mistake_inside_a_part_is_found_too(here, capsys):
    extra = (
        "model = dict(type='ToyNest', data_preprocessor=dict(type='BaseDataPreprocesor')); "
        'loss = None'
    )
    (here / 'nest.py').write_text(
        'from mmengine.model import BaseModel\nfrom mmengine.registry import MODELS\n'
        '@MODELS.register_module(force=True)\nclass ToyNest(BaseModel):\n '
        '   def forward(self): ...\n'
    )
    _, output = run(here, capsys, f"custom_imports = dict(imports=['nest']); {extra}")
    assert (
        "model.data_preprocessor: there is no model 'BaseDataPreprocesor'. Did you mean"
        in output.err
    )


def test_a_missing_file_suggests_its_neighbour(here):
    (here / 'run.py').touch()
    with pytest.raises(ConfigError, match="no such config file. Did you mean 'run.py'"):
        load_config('rn.py')


@pytest.mark.parametrize(
    'extra, warning',
    [
        (
            "custom_hook = [dict(type='EMAHook')]",
            "nothing reads 'custom_hook'. Did you mean 'custom_hooks'?",
        ),
        ("optim_wrapper['paramwise_cfg'] = dict(bias_lr_mul=0)", "mean 'bias_lr_mult'?"),
        ('param_schedulers = []', "Did you mean 'param_scheduler'?"),
        (
            "train_cfg = dict(max_iters=2); param_scheduler = dict(type='ConstantLR')",
            'it steps once an epoch',
        ),
        (
            (
                'train_cfg = dict(max_iters=2); default_hooks = '
                "dict(checkpoint=dict(type='CheckpointHook', interval=1))"
            ),
            'its interval counts epochs',
        ),
        ('train_cfg = dict(max_iters=2)', None),
    ],
)
def test_what_would_do_nothing_is_refused(here, capsys, extra, warning):
    status, output = run(here, capsys, extra)
    assert status == (2 if warning else 0) and (warning or '') in output.err
    assert 'WARNING' not in output.out


def test_an_error_in_the_users_code_keeps_its_traceback(here, capsys):
    with pytest.raises(TypeError) as caught:
        run(here, capsys, "model = dict(type='tests.kit.net', width='wide')")
    assert not isinstance(caught.value, ConfigError)


def test_overrides_add_up_and_reach_helper_variables(here, capsys):
    first = ['--cfg-options', 'rate=0.5', 'train_cfg.max_epochs=2']
    second = [
        '--cfg-options',
        'default_hooks.logger.interval=5',
        "custom_hooks=[dict(type='EMAHook')]",
    ]
    assert run(here, capsys, '', *first, *second)[0] == 0
    assert [(r['iter'], r['lr']) for r in kit.records(here / 'work_dirs/run')] == [
        (5, 0.5),
        (10, 0.5),
    ]


SETTINGS = {'name': 'café', 'optim_wrapper': {'optimizer': {'lr': 0.001}}}
TEXTS = {
    'py': "name = 'café'\noptim_wrapper = dict(optimizer=dict(lr=1e-3))\n",
    'json': json.dumps(SETTINGS, ensure_ascii=False, indent=1),
    'yaml': yaml.dump(SETTINGS, allow_unicode=True).replace('0.001', '1e-3'),
}


@pytest.mark.parametrize('suffix', TEXTS)
@pytest.mark.parametrize('encoding', ['utf-8', 'utf-8-sig', 'utf-16'])
def test_a_file_as_users_save_it_gives_the_same_config(here, suffix, encoding):
    name = f'résumé v1.2.{suffix}'
    (here / name).write_bytes(TEXTS[suffix].replace('\n', '\r\n').encode(encoding))
    (here / 'child.py').write_text(f'_base_ = {name!r}\n', encoding)
    assert load_config(name).to_dict() == load_config('child.py').to_dict() == SETTINGS


@pytest.mark.parametrize(
    'name, data, message',
    [
        ('a.json', b'{\n"a": 1,,}', 'line 2: syntax error'),
        ('a.yaml', b'a: 1\n b: [', 'line 2: syntax error'),
        ('a.yaml', b'- 1', 'must map keys to values'),
        ('a.yaml', gzip.compress(b'a: 1'), 'not UTF-8 text'),
        ('a.py', "a = 'é'".encode('cp1252'), 'not UTF-8'),
        ('a.toml', b'a = 1', 'must end in .py'),
        ('a.py', b"_base_ = 'a.py'", 'form a loop'),
    ],
    ids=lambda value: value if isinstance(value, str) else '',
)
def test_a_file_that_cannot_be_read_says_why(here, name, data, message):
    (here / name).write_bytes(data)
    with pytest.raises(ConfigError, match=message):
        load_config(name)
