from pathlib import Path

import mmengine.runner

import runner_pkg
from runner_pkg.hooks import Hook
from runner_pkg.testing import RunnerTestCase


class Count(Hook):
    steps = 0

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.steps += 1


class TestOnOurs(RunnerTestCase):
    kind = runner_pkg.Runner

    def test_both_configs_train_validate_and_test(self):
        for cfg, steps in ((self.epoch_based_cfg, 8), (self.iter_based_cfg, 12)):
            runner, hook = self.build_runner(cfg), Count()
            runner.register_hook(hook)
            runner.train()
            assert (type(runner), hook.steps, runner.test()) == (self.kind, steps, {'acc': 1})
        self.clear_work_dir()
        assert not list(Path(self.temp_dir.name).iterdir())


class TestOnStock(TestOnOurs):
    stock, kind = True, mmengine.runner.Runner


class TestDistributed(RunnerTestCase):
    def test_one_process_can_join_a_group(self):
        self.setup_dist_env()
        self.epoch_based_cfg.launcher = 'pytorch'
        runner = self.build_runner(self.epoch_based_cfg)
        runner.train()
        assert runner.distributed and hasattr(runner.model, 'module') and runner.iter == 8
