"""Advice for a script, which has no config."""

from dataclasses import replace

from runner_pkg.analysis.finding import Finding

KEEPING_FREED_MEMORY = {
    'MALLOC_TRIM_THRESHOLD_': '2147483647',
    'MALLOC_MMAP_THRESHOLD_': '33554432',
}
CALLS = {
    'env_cfg.num_threads': 'torch.set_num_threads({})',
    'env_cfg.gc_freeze': 'gc.freeze() before the loop',
    'env_cfg.gc_threshold': 'gc.set_threshold({})',
    'env_cfg.keep_freed_memory': (
        'start Python with ' + ' and '.join(map('='.join, KEEPING_FREED_MEMORY.items()))
    ),
    'compile.dynamic': 'torch.compile(..., dynamic=True)',
}


def in_code(finding: Finding) -> Finding:
    """Its `cfg_options` as lines of code. One with no such line is dropped: the fix says it."""
    options = finding.cfg_options
    of_loader = [
        f'{key.split(".")[1]}={value}' for key, value in options.items() if '_dataloader.' in key
    ]
    code = [f'DataLoader(..., {", ".join(of_loader)})'] if of_loader else []
    code += [CALLS[key].format(value) for key, value in options.items() if key in CALLS]
    fix = f'{finding.fix} In code: {"; ".join(code)}.' if code else finding.fix
    where = finding.where.replace('train_dataloader', 'the training DataLoader')
    where = where.replace('val_dataloader', 'the validation DataLoader')
    return replace(finding, where=where, fix=fix, cfg_options={})
