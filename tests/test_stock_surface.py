"""What scripts, hooks and subclasses do to mmengine's Runner has the same result on ours."""

import mmengine.hooks
import mmengine.runner
import numpy as np
import pytest
import torch
from mmengine.config import Config
from mmengine.optim import OptimWrapper
from mmengine.registry import MODELS, Registry
from mmengine.runner.loops import _InfiniteDataloaderIterator

from runner_pkg import ConfigError, Runner
from runner_pkg.builders.check import check_config
from tests import kit

ACCURACY = dict(type='runner_pkg.Accuracy')


@pytest.fixture
def on_both(tmp_path):
    """Trains on each Runner with new hooks, and returns ours once the weights agree."""

    def train(hooks=list, **keys):
        runners = []
        for name, build in (('stock', kit.stock_runner), ('ours', Runner.from_cfg)):
            runner = build(kit.base_model_config(tmp_path / name, **keys))
            for hook in hooks():
                runner.register_hook(hook)
            runner.train()
            runners.append(runner)
        stock, ours = runners
        assert (ours.iter, kit.weights(ours)) == (stock.iter, kit.weights(stock))
        return ours

    return train


class Do(mmengine.hooks.Hook):
    def __init__(self, stage, step, action):
        setattr(self, stage, lambda runner, **_: action(runner) if runner.iter == step else None)


@pytest.mark.parametrize(('name', 'value', 'steps'), [('_max_epochs', 1, 5), ('_max_iters', 7, 7)])
def test_a_hook_ends_the_run_by_a_private_limit(on_both, name, value, steps):
    def hooks():
        return [Do('after_train_iter', 2, lambda runner: setattr(runner.train_loop, name, value))]

    assert on_both(hooks, by_epoch=name == '_max_epochs').iter == steps


@pytest.mark.slow
def test_a_hook_swaps_in_a_loader(on_both):
    sizes = []

    def swap(runner):
        loop = runner.train_loop
        loop.dataloader = torch.utils.data.DataLoader(kit.Points(), batch_size=10)
        loop.dataloader_iterator = _InfiniteDataloaderIterator(loop.dataloader)

    class Sizes(mmengine.hooks.Hook):
        def before_train_iter(self, runner, batch_idx, data_batch=None):
            sizes.append(len(data_batch[0]))

    on_both(lambda: [Do('before_train_iter', 2, swap), Sizes()], by_epoch=False)
    assert sizes == 2 * ([4] * 3 + [10] * 12)


def test_an_iterator_whose_place_cannot_be_saved_is_refused(tmp_path):
    loop = Runner.from_cfg(kit.config(tmp_path, by_epoch=False)).train_loop
    with pytest.raises(ConfigError, match=r'Set train_loop\.dataloader'):
        loop.dataloader_iterator = iter([])


def test_with_no_scope_a_library_builds_from_its_own_registry(tmp_path):
    library = Registry('model', parent=MODELS, scope='unscoped_library')
    library.register_module('Trunk', module=torch.nn.Identity)

    class Built(kit.Wrapped):
        def __init__(self):
            super().__init__()
            self.trunk = library.build(dict(type='Trunk'))

    runner = kit.train(kit.base_model_config(tmp_path), model=dict(type=Built), default_scope=None)
    assert isinstance(runner.model.trunk, torch.nn.Identity)


def test_a_class_that_a_pure_python_config_imports_is_no_misspelled_key(tmp_path):
    assert check_config(kit.base_model_config(tmp_path, DataPreprocessor=torch.nn.Identity)) == []


def test_an_optimizer_constructor_has_keys_of_its_own(on_both):
    class OnlyNamed:
        def __init__(self, optim_wrapper_cfg, paramwise_cfg=None):
            self.name = optim_wrapper_cfg['modules']

        def __call__(self, model):
            return OptimWrapper(torch.optim.SGD(model.get_submodule(self.name).parameters(), 0.1))

    runner = on_both(optim_wrapper=dict(constructor=OnlyNamed, modules='net.4'))
    assert len(runner.optim_wrapper.optimizer.param_groups[0]['params']) == 2


def test_a_loop_that_turns_epochs_into_steps_counts_steps(on_both, tmp_path):
    class InEpochs(mmengine.runner.IterBasedTrainLoop):
        def __init__(self, runner, dataloader, max_epochs):
            loader = runner.build_dataloader(dataloader, seed=runner.seed)
            super().__init__(runner, loader, max_epochs * len(loader))

    keys = dict(by_epoch=False, every=4, train_cfg=dict(type=InEpochs, max_epochs=2))
    assert on_both(**keys).iter == 10
    start = dict(resume=True, load_from=str(tmp_path / 'ours/iter_4.pth'))
    resumed = kit.train(kit.base_model_config(tmp_path / 'again', **keys, **start))
    assert 'may not be bit-exact' in kit.log_of(resumed)


def test_test_scores_the_named_file_though_the_config_says_resume(tmp_path):
    cfg = kit.config(tmp_path, resume=True)
    kit.train(cfg)
    named = str(tmp_path / 'epoch_1.pth')
    sets = dict(test_dataloader=cfg['val_dataloader'], test_evaluator=cfg['val_evaluator'])
    runner = Runner.from_cfg({**cfg, **sets, 'load_from': named})
    runner.test()
    saved = torch.load(named, weights_only=True)['state_dict']
    assert kit.weights(runner) == {key: value.tolist() for key, value in saved.items()}


def test_arrays_in_dataset_meta_open_with_plain_torch(tmp_path):
    class Poses(kit.Points):
        @property
        def metainfo(self):
            return {'sigmas': np.array([0.25, 0.5]), 'names': np.array(['eye', 'ear'])}

    cfg = kit.base_model_config(tmp_path)
    cfg['train_dataloader']['dataset'] = dict(type=Poses)
    kit.train(cfg)
    meta = torch.load(tmp_path / 'epoch_3.pth', weights_only=True)['meta']['dataset_meta']
    assert (np.asarray(meta['sigmas']).tolist(), meta['names']) == ([0.25, 0.5], ['eye', 'ear'])


@pytest.mark.parametrize('name', ['CheckpointHook', 'LoggerHook', 'ParamSchedulerHook'])
def test_a_default_hook_is_found_by_mmengines_class(tmp_path, name):
    hooks = Runner.from_cfg(kit.config(tmp_path)).hooks
    found = [hook for hook in hooks if isinstance(hook, getattr(mmengine.hooks, name))]
    assert [type(hook).__name__ for hook in found] == [name]


def test_no_public_name_of_mmengines_runner_is_missing(tmp_path):
    public = {name for name in dir(mmengine.runner.Runner) if not name.startswith('_')}
    assert public - set(dir(Runner.from_cfg(kit.config(tmp_path)))) == set()


def test_a_subclass_names_its_arguments_and_builds_its_own_optimizer(tmp_path):
    class Mine(Runner):
        def __init__(self, model, work_dir, **keys):
            super().__init__(model, work_dir, **keys)

        def build_optim_wrapper(self, optim_wrapper):
            return OptimWrapper(torch.optim.SGD(self.model.parameters(), lr=0.5))

        def build_logger(self, **options):
            raise AssertionError

    runner = Mine.from_cfg(Config(kit.base_model_config(tmp_path)))
    runner.train()
    assert {record['lr'] for record in kit.records(tmp_path)} == {0.5}
    assert 'Mine.build_logger is never called' in kit.log_of(runner)
    Mine.register_hooks = Mine.build_logger
    with pytest.raises(ValueError, match='Mine.register_hooks is never called'):
        Mine.from_cfg(Config(kit.base_model_config(tmp_path)))


def test_a_resume_can_leave_the_optimizer_out(tmp_path):
    trained = kit.train(kit.config(tmp_path / 'first'))
    runner = Runner.from_cfg(kit.config(tmp_path / 'second'))
    runner.resume(tmp_path / 'first/epoch_3.pth', resume_optimizer=False)
    assert (runner.iter, kit.weights(runner)) == (15, kit.weights(trained))
    assert not runner.optim_wrapper.optimizer.state


def test_the_config_is_left_in_work_dir_but_never_over_the_users_file(tmp_path):
    source = tmp_path / 'run.py'
    text = 'from tests.kit import Wrapped\nmodel = dict(type=Wrapped)\n'
    source.write_text(text)
    for folder in (tmp_path / 'out', tmp_path):
        Runner.from_cfg(kit.load_config(source, [f'work_dir={folder}']))
    assert 'Wrapped' in (tmp_path / 'out/run.py').read_text()
    assert source.read_text() == text


def test_a_model_that_cannot_validate_is_refused_before_it_trains(tmp_path):
    class OnlyTrains(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def train_step(self, data, optim_wrapper):
            raise AssertionError

    with pytest.raises(ConfigError, match='OnlyTrains has neither val_step nor forward'):
        kit.train(kit.base_model_config(tmp_path), model=dict(type=OnlyTrains))


class KeepsBoth(mmengine.hooks.EMAHook):
    """Like mmpretrain's hook, it takes a file's average even when the run does not resume."""

    def after_load_checkpoint(self, runner, checkpoint):
        self._swap_ema_state_dict(checkpoint)
        self.ema_model.load_state_dict(checkpoint['ema_state_dict'])


def test_a_hook_that_loads_its_own_average_is_scored_on_it(tmp_path):
    cfg = kit.base_model_config(tmp_path, custom_hooks=[dict(type=KeepsBoth, momentum=0.1)])
    trained, path = kit.train(cfg), str(tmp_path / 'epoch_2.pth')
    averaged = {key: value.tolist() for key, value in torch.load(path)['state_dict'].items()}
    runner, seen = Runner.from_cfg({**cfg, 'load_from': path, 'val_evaluator': ACCURACY}), []
    runner.register_hook(Do('before_val_iter', 0, lambda r: seen.append(kit.weights(r))))
    runner.val()
    assert seen[0] == averaged != kit.weights(trained)


def test_a_hook_that_runs_validation_batches_itself_builds_no_graph(tmp_path):
    runner, modes = kit.train(kit.base_model_config(tmp_path)), []
    runner.register_hook(Do('after_val_iter', 15, lambda _: modes.append(torch.is_grad_enabled())))
    runner.val_loop.run_iter(0, next(iter(runner.val_dataloader)))
    assert modes == [False]


def test_a_script_gives_a_built_runner_a_test_set_by_private_names(tmp_path):
    cfg = kit.base_model_config(tmp_path) | {'val_evaluator': ACCURACY}
    runner = Runner.from_cfg(cfg)
    runner._test_loop = {}
    runner._test_dataloader, runner._test_evaluator = cfg['val_dataloader'], cfg['val_evaluator']
    assert runner.test() == Runner.from_cfg(cfg).val() != {}


def test_a_resume_under_another_schedule_says_what_it_does(tmp_path):
    def config(gamma):
        schedule = dict(type='StepLR', step_size=1, gamma=gamma)
        return kit.base_model_config(tmp_path, param_scheduler=schedule, resume=True)

    with pytest.raises(kit.Crash):
        kit.train(config(0.5), kit.crash_at(7))
    assert 'lr is 0.001, and was 0.005' in kit.log_of(kit.train(config(0.1)))
