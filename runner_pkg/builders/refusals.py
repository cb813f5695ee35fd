"""Set-ups that are known to train nothing or the wrong thing, as the built parts show."""

import torch
from mmengine.hooks import Hook

from runner_pkg.compat.hooks import stopping_early
from runner_pkg.compat.modules import BatchNorm
from runner_pkg.compat.optim import has_own_update
from runner_pkg.config.settings import Settings
from runner_pkg.config.signatures import mistake
from runner_pkg.distributed import comm, fsdp_plan
from runner_pkg.loops.combined_optimizer import parts_of
from runner_pkg.loops.train_module import TrainModule


def check_before_training(
    settings: Settings, train_module: TrainModule, hooks: list[Hook], *, alone: bool
) -> None:
    """`alone` says that no launcher has started the process."""
    module = train_module.module
    _check_training_step(settings, train_module)
    _check_float16(settings, train_module, alone=alone)
    _check_optimizers(settings, train_module)
    if settings.get('val_dataloader') is None and stopping_early(hooks):
        settings.idle('custom_hooks', 'EarlyStoppingHook does nothing without a val_dataloader.')
    if settings.get('fsdp') and alone:
        settings.idle('fsdp', 'it does nothing on one process. Use torchrun, or set fsdp=False.')
    has_norms = any(isinstance(layer, BatchNorm) for layer in module.modules())
    is_on_cpus = comm.world_size() > 1 and train_module.device.type == 'cpu'
    if settings.get('sync_bn') and has_norms and is_on_cpus:
        settings.idle(
            'sync_bn',
            'it does nothing on the CPU, where each rank normalises with its own batch. Set '
            'sync_bn=False.',
        )
    if settings.get('save_frozen') is False and all(p.requires_grad for p in module.parameters()):
        settings.idle('save_frozen', 'it does nothing, since no parameter is frozen. Remove it.')


def _check_optimizers(settings: Settings, train_module: TrainModule) -> None:
    for wrapper in train_module.wrappers:
        if (getattr(wrapper, 'clip_grad_kwargs', None) or {}).get('max_norm') == 0:
            problem = 'max_norm=0 makes every gradient 0. For no clipping, set clip_grad=None.'
            raise mistake(settings.source, 'optim_wrapper.clip_grad', problem)
    # Another library's optimizer, or a step of the user's, may work on copies of the weights.
    optimizers = [part for wrapper in train_module.wrappers for part in parts_of(wrapper.optimizer)]
    are_torchs = all(type(optimizer).__module__.startswith('torch.') for optimizer in optimizers)
    is_plain = are_torchs and not (
        settings.get('custom_step') or any(map(has_own_update, train_module.wrappers))
    )
    if is_plain and train_module.optimized().isdisjoint(train_module.parameters()):
        problem = "it holds none of the model's parameters. Build it from this very model."
        raise mistake(settings.source, 'optim_wrapper', problem)


def _check_training_step(settings: Settings, train_module: TrainModule) -> None:
    kinds = (kind for kind in type(train_module.module).__mro__ if 'training_step' in vars(kind))
    owner = next(kinds, None)
    is_passed_over = not (train_module.has_own_step or settings.get('custom_step'))
    if owner and owner.__name__ != 'LightningModule' and is_passed_over:
        raise mistake(
            settings.source,
            'model',
            f'{owner.__name__}.training_step would never be called. Have forward return its loss, '
            'or give it to step.update in a custom_step. To train without it, set '
            "custom_step=dict(type='PlainStep').",
        )


def _check_float16(settings: Settings, train_module: TrainModule, *, alone: bool) -> None:
    """Small gradients become 0 in it. A step or a wrapper of the user's own may scale them."""
    if settings.get('custom_step') or any(map(has_own_update, train_module.wrappers)):
        return
    policy = settings.fsdp and not alone and settings.fsdp.mp_policy
    if policy and fsdp_plan.policy(policy).param_dtype == torch.float16:
        if not train_module.has_scaler:
            raise mistake(
                settings.source,
                'fsdp.mp_policy',
                'in float16 small gradients become 0. Use bfloat16, or scale the loss with '
                "optim_wrapper=dict(type='AmpOptimWrapper', dtype='float16', ...).",
            )
    elif any(p.dtype == torch.float16 and p.requires_grad for p in train_module.optimized()):
        raise mistake(
            settings.source,
            'model',
            'it has weights in float16 that train, where small gradients become 0, and no scaler '
            'can help. Build it in bfloat16; or in float32, with '
            "optim_wrapper=dict(type='AmpOptimWrapper', ...).",
        )
