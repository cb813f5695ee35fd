from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from torch import nn

from runner_pkg.errors import ConfigError
from runner_pkg.hooks import ExportHook
from tests import kit

HOOK = dict(type='ExportHook')
pytestmark = pytest.mark.filterwarnings('ignore:.*torch.jit.*')


def load(path):
    return torch.export.load(path).module() if path.suffix == '.pt2' else torch.jit.load(path)


def export(model, batch, folder, **arguments):
    """Export a plain module that takes the whole batch; returns the warnings."""
    runner = SimpleNamespace(model=model, logger=MagicMock(), work_dir=str(folder), timestamp='1')
    hook = ExportHook(**arguments)
    hook.before_train(runner)
    hook.before_train_iter(runner, 0, batch)
    hook.after_train(runner)
    return [call.args[0] for call in runner.logger.warning.call_args_list]


@pytest.mark.parametrize(('format', 'name'), [('export', 'model.pt2'), ('trace', 'model.pt')])
def test_the_file_is_the_trained_model_at_any_batch_size(make_run, format, name):
    expected = make_run().train().outcome()
    run = make_run(dict(HOOK, format=format)).train()
    assert run.outcome() == expected
    loaded = load(run.work_dir / name)
    for inputs in (torch.randn(1, 4), torch.randn(21, 4)):
        torch.testing.assert_close(loaded(inputs), run.net.eval()(inputs))
    assert 'Inputs: float32[batch, 4]' in run.log and run.warnings == []


def test_a_run_resumed_at_its_end_still_exports(make_run):
    trained = make_run(resume=False).train()
    for notes in trained.work_dir.rglob('*.notes'):  # as if it was killed right after its last save
        notes.unlink()
    run = make_run(dict(HOOK, format='trace', path='out/net.pt'), resume=True).train()
    inputs = torch.randn(3, 4)
    torch.testing.assert_close(
        load(run.work_dir / 'out/net.pt')(inputs), trained.net.eval()(inputs)
    )


def test_script_keeps_a_branch_on_the_data(tmp_path):
    class Branching(nn.Module):
        def forward(self, x):
            return x if bool(x.sum() > 0) else -x

    assert export(Branching(), torch.ones(2, 2), tmp_path, format='script') == []
    assert load(tmp_path / 'model.pt')(-torch.ones(3)).tolist() == [1, 1, 1]


@pytest.mark.parametrize('format', ['export', 'trace'])
def test_a_compiled_model_with_a_dict_batch_of_one(tmp_path, format):
    class Text(nn.Embedding):
        def forward(self, ids, mask, labels=None):
            logits = super().forward(ids) * mask[..., None]
            return dict(logits=logits, loss=None if labels is None else logits.sum())

    model, ids = Text(9, 3), torch.ones(1, 5, dtype=torch.long)
    compiled = torch.compile(model, backend='eager')
    batch = dict(ids=ids, mask=ids.float(), labels=ids.clone())
    assert export(compiled, batch, tmp_path, format=format, omit=['labels']) == []
    [path] = tmp_path.iterdir()
    ids, mask = torch.randint(9, (4, 5)), torch.rand(4, 5)
    torch.testing.assert_close(load(path)(ids, mask), {'logits': model(ids, mask)['logits']})


@pytest.mark.parametrize(('format', 'name'), [('export', 'model.pt2'), ('trace', 'model.pt')])
def test_a_wrong_export_warns_once_and_spares_the_older_file(tmp_path, format, name):
    class BakesInBatchSize(nn.Module):
        def forward(self, x):
            return x / int(len(x))

    (tmp_path / name).write_text('older')
    [warning] = export(BakesInBatchSize(), torch.ones(4, 2), tmp_path, format=format)
    assert 'could not export' in warning
    assert [path.read_text() for path in tmp_path.iterdir()] == ['older']
    fixed = dict(format=format, dynamic_batch=False)
    assert export(BakesInBatchSize(), torch.ones(4, 2), tmp_path, **fixed) == []
    assert load(tmp_path / name)(torch.ones(4, 2)).sum() == 2


def test_a_folder_that_cannot_be_written_fails_before_the_first_step(make_run):
    run = make_run(dict(HOOK, path=f'{__file__}/model.pt2'))
    with pytest.raises(TypeError, match='path: cannot write'):
        run.train()
    assert run.losses == {}


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        (dict(format='scirpt'), "Did you mean 'script'"),
        (dict(path='model.onnx'), 'must end in .pt2'),
        (dict(omit='labels'), 'omit must be a list'),
        (dict(tolerance=-1), 'tolerance must be'),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ConfigError, match=message):
        ExportHook(**arguments)


@pytest.mark.parametrize(
    'form', [lambda x, y: dict(input=x, label=y, name='a'), lambda x, y: (x, y, 'a')]
)
def test_with_a_loss_it_finds_the_input_in_any_form_of_batch(tmp_path, form):
    loader = dict(dataset=[form(*each) for each in kit.Points()], batch_size=4)
    hooks = [dict(type='ExportHook', format='trace')]
    runner = kit.train(kit.config(tmp_path, train_dataloader=loader, custom_hooks=hooks))
    points = torch.randn(3, 4)
    torch.testing.assert_close(load(tmp_path / 'model.pt')(points), runner.model.eval()(points))


@pytest.mark.parametrize('wrapper', [{}, dict(type='AmpOptimWrapper', dtype='bfloat16')])
def test_one_part_is_exported_with_the_inputs_of_its_first_call(tmp_path, wrapper):
    cfg = kit.config(tmp_path, optim_wrapper=dict(wrapper, optimizer=dict(type='SGD', lr=0.1)))
    runner = kit.train(cfg, dict(type='ExportHook', module='4'))
    inputs = torch.randn(3, 8)
    exported = torch.export.load(tmp_path / 'model.pt2').module()
    torch.testing.assert_close(exported(inputs), runner.model[4](inputs))
    with pytest.raises(ValueError, match="no part '9'"):
        kit.train(kit.config(tmp_path), dict(type='ExportHook', module='9'))


def test_a_torch_with_no_torchscript_is_refused_before_training(monkeypatch):
    monkeypatch.delattr(torch.jit, 'trace', raising=False)
    with pytest.raises(ValueError, match="no TorchScript. Set format='export'"):
        ExportHook(format='trace')
