"""What programs may rely on, as plain data.

At a release, run this file and keep what it prints as `tests/fixtures/surface/<commit>.json`.
"""

import argparse
import inspect
import json
import tempfile
from importlib import import_module

from mmengine.registry import Registry

from runner_pkg import Runner, cli, registry
from runner_pkg.config.keys import KEYS, SECTIONS
from runner_pkg.hooks.base import RunnerLike
from tests import kit

PACKAGES = ('runner_pkg', 'runner_pkg.hooks', 'runner_pkg.evaluation', 'runner_pkg.examples')
# What the manual names outside any `__all__`, and the loops.
NAMED = {
    'runner_pkg.analysis.traces.analyze': ['analyze'],
    'runner_pkg.analysis.traces.summary': ['summarize'],
    'runner_pkg.cli': ['main'],
    'runner_pkg.hooks.base': ['Hook', 'RunnerLike'],
    'runner_pkg.hooks.profiler_hook': ['check_kineto'],
    'runner_pkg.loops': ['EpochBasedTrainLoop', 'IterBasedTrainLoop', 'TrainLoop'],
    'runner_pkg.runner': ['Runner'],
    'runner_pkg.state.saving': ['SaveRequest'],
    'runner_pkg.testing': ['RunnerTestCase', 'ToyDataset', 'ToyMetric', 'ToyModel'],
}
METHODS = {
    'runner_pkg.Runner': (
        'build_dataloader build_evaluator call_hook from_cfg halt load_checkpoint '
        'register_custom_hooks register_hook request_save resume save_checkpoint test train '
        'unregister_hook val'
    ),
    'runner_pkg.hooks.Hook': 'never_fatal on_exception',
    'runner_pkg.loops.TrainLoop': 'run run_iter',
    'runner_pkg.testing.RunnerTestCase': 'build_runner clear_work_dir setup_dist_env',
}
ATTRIBUTES = {
    'runner': (
        f'{" ".join(RunnerLike.__annotations__)} by_epoch default_scope deterministic device '
        'distributed hooks launcher loss model_name phase rank test_evaluator timeline val_begin '
        'val_evaluator val_interval'
    ),
    'train_loop': (
        'dataloader epoch iter max_epochs max_iters runner step stop_training val_begin '
        'val_interval'
    ),
    'val_loop': 'dataloader evaluator fp16 run run_iter runner',
}


def resolve(path):
    module, *rest = path.split('.')
    found = import_module(module)
    for name in rest:
        if inspect.ismodule(found) and not hasattr(found, name):
            import_module(f'{found.__name__}.{name}')
        found = getattr(found, name)
    return found


def arguments(target):
    """[name, kind, default] of each. The default is None where there is none."""
    try:
        parameters = inspect.signature(target).parameters.values()
    except (TypeError, ValueError):
        return []
    return [
        [each.name, each.kind.name, None if each.default is each.empty else _shown(each.default)]
        for each in parameters
    ]


def _shown(default):
    return getattr(default, '__name__', None) or repr(default)


def registries():
    return {name: each for name, each in vars(registry).items() if isinstance(each, Registry)}


def registered_types():
    import_module('runner_pkg.examples')
    found = {}
    for name, each in registries().items():
        each.import_from_location()
        for key, kind in each.module_dict.items():
            if kind.__module__.startswith('runner_pkg.'):
                found[f'{name}.{key}'] = arguments(kind)
    return found


def flags(command):
    parser = argparse.ArgumentParser()
    import_module(f'runner_pkg.cli.{command}').add_arguments(parser)
    return {
        name: {
            'nargs': action.nargs,
            'default': repr(action.default),
            'required': action.required,
            'choices': sorted(action.choices or ()),
        }
        for action in parser._actions
        for name in action.option_strings or [action.dest]
    }


def config_keys():
    keys = {key: sorted(kind.__name__ for kind in kinds) for key, kinds in KEYS.items()}
    return keys | {f'{path}.{key}': [] for path, names in SECTIONS.items() for key in names}


def holders(runner):
    return {'runner': runner, 'train_loop': runner.train_loop, 'val_loop': runner.val_loop}


def built_runner(folder):
    cfg = kit.config(folder, log_level='ERROR')
    return Runner.from_cfg({**cfg, 'test_dataloader': cfg['val_dataloader']})


def describe():
    paths = [f'{name}.{each}' for name in PACKAGES for each in import_module(name).__all__]
    paths += [f'{module}.{name}' for module, names in NAMED.items() for name in names]
    paths += [f'{owner}.{name}' for owner, names in METHODS.items() for name in names.split()]
    paths += [f'runner_pkg.registry.{name}' for name in registries()]
    with tempfile.TemporaryDirectory() as folder:
        attributes = {
            name: [each for each in ATTRIBUTES[name].split() if hasattr(holder, each)]
            for name, holder in holders(built_runner(folder)).items()
        }
    return {
        'names': {path: arguments(resolve(path)) for path in paths},
        'types': registered_types(),
        'attributes': attributes,
        'config_keys': config_keys(),
        'flags': {command: flags(command) for command in cli.COMMANDS},
    }


if __name__ == '__main__':
    sections = [
        f'"{name}": {{\n'
        + ',\n'.join(f' "{key}": {json.dumps(value)}' for key, value in entries.items())
        + '\n}'
        for name, entries in describe().items()
    ]
    print('{\n' + ',\n'.join(sections) + '\n}')
