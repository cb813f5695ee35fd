"""The top-level keys that a run acts on, and the types that their values can have."""

import os
from collections.abc import Mapping

_ANY, _DICT, _FLAG, _PATH = (object,), (Mapping,), (bool,), (str, os.PathLike)
KEYS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(('model', 'loss', 'data_preprocessor', 'optim_wrapper'), _ANY),
    **dict.fromkeys(('train_dataloader', 'val_dataloader', 'test_dataloader'), _ANY),
    **dict.fromkeys(('train_cfg', 'val_cfg', 'test_cfg', 'param_scheduler'), _ANY),
    **dict.fromkeys(('val_evaluator', 'test_evaluator', 'visualizer', 'log_processor'), _ANY),
    **dict.fromkeys(('device', 'runner_type', 'log_level'), _ANY),
    **dict.fromkeys(('default_hooks', 'env_cfg', 'randomness', 'auto_scale_lr'), _DICT),
    **dict.fromkeys(('custom_imports', 'custom_step', 'eval_step', 'model_wrapper_cfg'), _DICT),
    **dict.fromkeys(('find_unused_parameters', 'check_finite', 'trust_checkpoint'), _FLAG),
    **dict.fromkeys(('channels_last', 'probes', 'save_frozen', 'requeue', 'train_loss'), _FLAG),
    **dict.fromkeys(('work_dir', 'load_from'), _PATH),
    **dict.fromkeys(('launcher', 'default_scope', 'experiment_name', 'resume_data'), (str,)),
    **dict.fromkeys(('compile', 'fsdp'), (bool, Mapping)),
    # The built-in hook of each of these checks its value.
    **dict.fromkeys(('max_time', 'explain', 'skip_bad', 'watchdog'), _ANY),
    **dict.fromkeys(('skip', 'hparams', 'load_keys'), _DICT),
    'micro_batch_size': _ANY,
    **dict.fromkeys(
        ('activation_checkpointing', 'efficient_conv_bn_eval', 'freeze'), (list, tuple, str)
    ),
    'predict_dataloader': _ANY,
    'custom_hooks': (list, tuple),
    'resume': (bool, *_PATH),
    'sync_bn': (bool, str),
}
# Keys of mmcv 1.x, which mmengine passes over in silence, and what replaces each.
RETIRED = {
    'resume_from': "resume='path/to/checkpoint.pth'",
    'auto_resume': 'resume=True',
}
