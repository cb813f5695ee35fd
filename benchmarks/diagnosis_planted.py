"""Plant slowdowns in the example configs, and check each finding against the fix, measured.

A case runs as planted, then with the first finding's own `cfg_options`; for a finding without any,
with the planted fault removed. The two alternate. Both speed-ups are medians over the rounds, and
the cause must come first in the first run. Run it on an idle machine.
"""

import argparse
import json
import os
import socket
import statistics
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from runner_pkg import Runner, load_config
from runner_pkg.cli.trials.processes import Trial
from runner_pkg.config.overrides import put

CONFIGS = Path(__file__).parents[1] / 'configs'
BASES = {
    'mnist': ('mnist_cnn.py', {'train_cfg.max_epochs': 2}),
    'text': ('text_transformer.py', {'train_cfg.max_iters': 100}),
    'video': ('video_conv3d.py', {'train_cfg.max_epochs': 1}),
    'slow_loader': ('slow_loader.py', {'train_cfg.max_epochs': 1}),
}
TRANSFORMS, WORKERS = 'train_dataloader.dataset.transforms', 'train_dataloader.num_workers'
THREADS, SAVING = 'env_cfg.num_threads', 'default_hooks.checkpoint'


@dataclass(frozen=True)
class Case:
    name: str
    base: str
    fault: dict
    cause: str = ''
    where: str = ''
    setting: dict = field(default_factory=dict)  # in both runs, as a second fault is
    ranks: int = 1


def hook(kind, **arguments):
    return {'custom_hooks': [dict(type=kind, **arguments)]}


def transform(kind, **arguments):
    return {TRANSFORMS: [dict(type='RandomShift'), dict(type=kind, **arguments)]}


def short_epochs(seconds):
    return {
        'train_dataloader.num_batch_per_epoch': 12,
        'train_dataloader.worker_init_fn': dict(type='connect', seconds=seconds),
        'train_cfg': dict(max_epochs=8, val_interval=8),
        f'{SAVING}.interval': 8,
        WORKERS: 1,
        THREADS: 1,
    }


def table(size_mb, every):
    saving = {f'{SAVING}.by_epoch': False, f'{SAVING}.interval': every, f'{SAVING}.save_best': None}
    return {'model.type': 'WithTable', 'model.table_mb': size_mb, **saving}


ONE = {'train_cfg.max_epochs': 1}
PLANTED = [
    Case(
        'elastic distortion',
        'slow_loader',
        {TRANSFORMS: [dict(type='ElasticDistortion', passes=2)]},
        'data_loading',
        'ElasticDistortion',
        {TRANSFORMS: []},
    ),
    Case(
        'Python filter, light',
        'mnist',
        transform('PythonFilter', passes=2),
        'data_loading',
        'PythonFilter',
    ),
    Case(
        'Python filter, one thread',
        'mnist',
        transform('PythonFilter', passes=3),
        'data_loading',
        'PythonFilter',
        {THREADS: 1},
    ),
    Case(
        'remote read, 0.2 ms',
        'mnist',
        transform('RemoteRead', ms=0.2),
        'data_loading',
        'RemoteRead',
    ),
    Case(
        'remote read, 1 ms',
        'mnist',
        transform('RemoteRead', ms=1),
        'data_loading',
        'RemoteRead',
        ONE,
    ),
    Case(
        'remote read, one worker',
        'mnist',
        transform('RemoteRead', ms=0.8),
        'data_loading',
        'RemoteRead',
        {**ONE, WORKERS: 1, THREADS: 1},
    ),
    Case(
        'remote dataset',
        'text',
        {'train_dataloader.dataset.type': 'RemoteText'},
        'data_loading',
        'RemoteText',
    ),
    Case(
        'costly collate',
        'text',
        {'train_dataloader.collate_fn': dict(type='checksum_collate')},
        'data_loading',
        'checksum_collate',
    ),
    Case('worker start, 0.1 s', 'mnist', short_epochs(0.1), 'loader_startup'),
    Case('worker start, 0.4 s', 'mnist', short_epochs(0.4), 'loader_startup'),
    Case('hook, 3 ms', 'mnist', hook('Upload', ms=3), 'hook', 'Upload'),
    Case('hook, 20 ms', 'text', hook('Upload', ms=20), 'hook', 'Upload'),
    Case('hook, one 1.5 s stall', 'mnist', hook('Upload', ms=1500, every=100), 'hook', 'Upload'),
    Case(
        'hook that sorts weights',
        'text',
        hook('WeightQuantiles', every=2),
        'hook',
        'WeightQuantiles',
    ),
    Case('validation every 10 steps', 'text', {'train_cfg.val_interval': 10}, 'validation'),
    Case('validation every 25 steps', 'text', {'train_cfg.val_interval': 25}, 'validation'),
    Case('100 MB every 4 steps', 'mnist', table(100, 4), 'checkpoint', '', ONE),
    Case('30 MB every step', 'mnist', table(30, 1), 'checkpoint', '', ONE),
    Case('many small objects', 'mnist', {'model.type': 'Annotating'}, 'garbage_collection'),
    Case('gc.collect() in a hook', 'text', hook('Tidy'), 'garbage_collection', 'Tidy'),
    Case('8 threads', 'text', {THREADS: 8}, 'thread_contention'),
    Case('32 threads', 'mnist', {THREADS: 32}, 'thread_contention', '', ONE),
    Case(
        'hook, and a lighter read',
        'mnist',
        hook('Upload', ms=30),
        'hook',
        'Upload',
        {**ONE, **transform('RemoteRead', ms=0.1)},
    ),
    Case(
        'read, and a lighter hook',
        'mnist',
        transform('RemoteRead', ms=0.6),
        'data_loading',
        'RemoteRead',
        {**ONE, **hook('Upload', ms=5)},
    ),
    Case(
        'validation, and a hook',
        'text',
        {'train_cfg.val_interval': 10},
        'validation',
        '',
        hook('Upload', ms=4),
    ),
    Case(
        'a slow rank',
        'mnist',
        hook('RankDelay', ms=20),
        'straggler',
        'rank 1',
        {THREADS: 1},
        ranks=2,
    ),
    Case(
        'a large model, small batches',
        'text',
        {'model.width': 256, 'train_dataloader.batch_size': 1},
        'communication',
        '',
        {THREADS: 1, 'val_dataloader': None, 'default_hooks.checkpoint.save_best': None},
        ranks=2,
    ),
]
HEALTHY = [
    Case('as shipped', 'mnist', {}),
    Case('as shipped', 'text', {}),
    Case('as shipped', 'video', {}),
    Case('one thread', 'mnist', {THREADS: 1}),
    Case('one thread', 'text', {THREADS: 1}),
    Case(
        'a persistent worker',
        'mnist',
        {THREADS: 1, WORKERS: 1, 'train_dataloader.persistent_workers': True},
    ),
    Case('a cheap transform', 'mnist', {TRANSFORMS: [dict(type='RandomShift')]}),
    Case('accumulation', 'text', {'optim_wrapper.accumulative_counts': 4}),
    Case(
        'a profile, and a slow start',
        'mnist',
        {
            'custom_hooks': [dict(type='ProfilerHook', by_epoch=False, start=5, profile_times=20)],
            WORKERS: 1,
            THREADS: 1,
            'train_dataloader.persistent_workers': True,
            'train_dataloader.worker_init_fn': dict(type='connect', seconds=1),
        },
    ),
    Case(
        'two ranks',
        'mnist',
        {THREADS: 1, 'train_dataloader.batch_size': 128, 'train_cfg.max_epochs': 3},
        ranks=2,
    ),
]


def train(base, options, folder, environment):
    import planted  # noqa: F401

    os.environ.update(environment)
    name, shortened = BASES[base]
    cfg = load_config(CONFIGS / name, [f'work_dir={folder}', 'custom_hooks=[]'])
    for key, value in {**shortened, **options}.items():
        put(cfg._cfg_dict, key.split('.'), value)
    Runner.from_cfg(cfg).train()


def diagnose(case, options):
    with tempfile.TemporaryDirectory() as folder, socket.create_server(('127.0.0.1', 0)) as probe:
        place = dict(
            MASTER_ADDR='127.0.0.1',
            MASTER_PORT=str(probe.getsockname()[1]),
            WORLD_SIZE=str(case.ranks),
        )
        probe.close()
        trials = [
            Trial(
                Path(folder, 'output'),
                train,
                case.base,
                options,
                folder,
                dict(place, RANK=str(rank), LOCAL_RANK=str(rank)),
            )
            for rank in range(case.ranks)
        ]
        for outcome in [trial.result(300) for trial in trials]:
            if outcome.error:
                raise RuntimeError(f'{case.name}: {outcome.error}')
        return json.loads(Path(folder, 'diagnosis.json').read_text())


def judge(case, rounds):
    """Whether the planted cause came first, and the error of its predicted speed-up."""
    planted, predicted, measured = {**case.setting, **case.fault}, [], []
    for number in range(rounds):
        slow = diagnose(case, planted)
        if not number:
            first = (slow['findings'] or [dict(cause='nothing', where='')])[0]
            if first['cause'] != case.cause or case.where not in first['where']:
                print(
                    (
                        f'| {case.name} | {case.base} | MISSED: {first["cause"]} '
                        f'{first["where"]} | | | |'
                    ),
                    flush=True,
                )
                return False, None
        fixed = {**planted, **first['cfg_options']} if first['cfg_options'] else case.setting
        predicted += [each['speedup'] for each in slow['findings'] if each['cause'] == case.cause][
            :1
        ]
        measured.append(slow['train_s'] / diagnose(case, fixed)['train_s'])
    expected, found = statistics.median(predicted), statistics.median(measured)
    error = expected / found - 1
    print(
        (
            f'| {case.name} | {case.base} | {first["cause"]} | '
            f'{expected:.2f} | {found:.2f} | {error:+.0%} |'
        ),
        flush=True,
    )
    return True, abs(error)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--rounds', type=int, default=3)
    parser.add_argument(
        '--only', nargs='+', default=[''], help='cases whose name or cause has one of these'
    )
    args = parser.parse_args()
    planted, healthy = (
        [
            case
            for case in cases
            if any(word in f'{case.name} {case.cause or "healthy"}' for word in args.only)
        ]
        for cases in (PLANTED, HEALTHY)
    )
    print(
        '| Planted | Config | First finding | Predicted | Measured '
        '| Error |\n|---|---|---|---|---|---|'
    )
    results = [judge(case, args.rounds) for case in planted]
    alarms = 0
    for case in healthy:
        for finding in diagnose(case, case.fault)['findings']:
            alarms += 1
            print(f'False alarm in {case.base}, {case.name}: {finding["summary"]}')
    errors = [error for _, error in results if error is not None] or [0]
    hits, close = sum(hit for hit, _ in results), sum(error <= 0.15 for error in errors)
    print(
        f'Cause and place first: {hits} of {len(results)}. Findings '
        f'in {len(healthy)} healthy runs: {alarms}.'
    )
    print(
        f'Prediction error: median {statistics.median(errors):.1%}; '
        f'within 15% in {close} of {len(errors)}.'
    )
    return (
        hits >= 0.95 * len(results)
        and not alarms
        and statistics.median(errors) <= 0.1
        and close >= 0.9 * len(errors)
    )


if __name__ == '__main__':
    sys.exit(not main())
