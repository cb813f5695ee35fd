"""A call of each function of `torch.nn.functional`, and one more for each optional argument."""

import inspect
import re

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

_HELPERS = r'_|[A-Z]|assert_|boolean_dispatch|handle_torch|has_torch'
_FOR_A_GPU = ('grouped_mm', 'scaled_grouped_mm', 'scaled_mm')
EVERY_NAME = [
    name
    for name in dir(F)
    if callable(getattr(F, name)) and not re.match(_HELPERS, name) and name not in _FOR_A_GPU
]
# Those that are private or deprecated, or that take no gradient or a class of their own.
LEFT_OUT = {'_stacklevel', '_random_samples', 'size_average', 'reduce', 'out', 'options'}

_chance = torch.Generator().manual_seed(0)


def fixed(*shape):
    return torch.rand(shape, generator=_chance) * 0.8 + 0.1


def free(*shape):
    return (fixed(*shape) - 0.4).requires_grad_()


ROWS, ROW = (4, 4), fixed(4)
CLASSES, SIGNS = torch.tensor([0, 3, 1, 1]), torch.tensor([1.0, -1, 1, -1])
GENERAL = dict(
    inplace=True, training=True, p=0.3, alpha=0.5, beta=0.5, eps=0.1, k=2.0, delta=0.1, margin=0.3,
    reduction='sum', return_indices=True, align_corners=True, ceil_mode=True, stride=1, padding=1,
    dilation=2, dim=0, dtype=torch.float64, weight=ROW, bias=ROW, pos_weight=ROW, momentum=0.5,
    ignore_index=1, label_smoothing=0.1, full=True, log_target=True, log_input=False, swap=True,
    negative_slope=0.3, min_val=-0.1, max_val=0.1, lower=0.2, upper=0.4, tau=0.5, hard=True,
    padding_idx=1, max_norm=0.5, norm_type=1.0, scale_grad_by_freq=True, sparse=True, blank=2,
    zero_infinity=True, padding_mode='border', value=1.0, linear_bias=ROW,
)  # fmt: skip


def _image(name):
    axes = int(re.search(r'(\d)d', name)[1])
    return free(2, 4, *[6] * axes), axes


def _of_images(name):
    image, axes = _image(name)
    if name.startswith('conv'):
        options = dict(bias=ROW, stride=2, padding=1, dilation=2)
        return (image, free(4, 4, *[2] * axes)), options
    if name.startswith('dropout'):
        return (image,), dict(training=False)
    if name.startswith('max_unpool'):
        pooled, places = getattr(F, f'max_pool{axes}d')(image.detach(), 2, return_indices=True)
        together = dict(output_size=[6] * axes, stride=2, padding=0)
        return (pooled.requires_grad_(), places, 2), together
    if name.startswith('fractional'):
        ratio = dict(output_size=None, output_ratio=[0.5] * axes)
        return (image, 2), dict(always=dict(output_size=3), output_ratio=ratio, output_size=2)
    if name.startswith('avg'):
        return (image, 2), dict(stride=1, padding=1, ceil_mode=True, count_include_pad=False)
    return (image, *[2] * (1 + name.startswith('lp'))), {}


def _attention():
    rows, square = free(3, 2, 4), free(4, 4)
    arguments = (rows, rows, rows, 4, 2, free(12, 4), free(12), None, None, False, 0.2, square, ROW)
    mask, apart = torch.ones(3, 3).triu(1).bool(), {f'{x}_proj_weight': free(4, 4) for x in 'qkv'}
    return arguments, dict(
        training=False,
        key_padding_mask=torch.tensor([[False, False, True]] * 2),
        need_weights=False,
        attn_mask=mask,
        use_separate_proj_weight=dict(apart, use_separate_proj_weight=True),
        **{key: dict(apart, use_separate_proj_weight=True) for key in apart},
        static_k=free(4, 3, 2),
        static_v=free(4, 3, 2),
        average_attn_weights=False,
        is_causal=dict(is_causal=True, attn_mask=mask),
    )


def _table():
    """For each name: its arguments, and the values of optional ones. A dict is several at once."""
    x, y, image, shares = free(*ROWS), fixed(*ROWS), free(2, 4, 6, 6), fixed(*ROWS).requires_grad_()
    twice, heads, lengths = dict(always=dict(scale_factor=2)), free(1, 2, 3, 4), torch.tensor([4])
    sized = dict(twice, size=dict(size=3, scale_factor=None), scale_factor=3)
    smooth = dict(sized, mode='bilinear', align_corners=dict(mode='bilinear', align_corners=True))
    statistics = dict(running_mean=ROW, running_var=ROW)
    bags = dict(
        offsets=dict(input=CLASSES, offsets=torch.tensor([0, 2])),
        include_last_offset=dict(
            input=CLASSES, offsets=torch.tensor([0, 4]), include_last_offset=True
        ),
        per_sample_weights=dict(mode='sum', per_sample_weights=free(2, 2)),
    )
    return {
        'affine_grid': ((free(2, 2, 3), [2, 1, 3, 3]), {}),
        'batch_norm': ((x, ROW, ROW), {}),
        'bilinear': ((x, y, free(4, 4, 4)), dict(bias=ROW)),
        'binary_cross_entropy': ((shares, y), {}),
        'channel_shuffle pixel_shuffle pixel_unshuffle': ((image, 2), {}),
        'native_channel_shuffle': ((image.detach(), 2), {}),
        'conv_tbc': ((free(5, 2, 4), free(2, 4, 4), ROW), dict(pad=1)),
        'cosine_embedding_loss': ((x, y, SIGNS), {}),
        'cosine_similarity': ((x, y), dict(dim=0, eps=0.1)),
        'cross_entropy nll_loss': ((x, CLASSES), {}),
        'ctc_loss': ((free(4, 1, 4), torch.tensor([[1, 3]]), lengths, lengths // 2), {}),
        'embedding': ((CLASSES, x), {}),
        'embedding_bag': (
            (),
            dict(bags, always=dict(input=CLASSES.view(2, 2), weight=x), mode='max'),
        ),
        'fold': ((free(2, 4, 4), 3, 2), dict(stride=1, padding=0, dilation=1)),
        'gaussian_nll_loss': ((x, y, shares), {}),
        'gelu': ((x,), dict(approximate='tanh')),
        'grid_sample': ((image, free(2, 3, 3, 2)), dict(mode='nearest')),
        'group_norm': ((image, 2), {}),
        'hardshrink softshrink': ((x,), dict(lambd=0.1)),
        'huber_loss l1_loss mse_loss': ((x, y), dict(weight=fixed(*ROWS))),
        'instance_norm': (
            (image,),
            dict(
                dict.fromkeys(statistics, statistics),
                use_input_stats=dict(statistics, use_input_stats=False),
            ),
        ),
        'interpolate': (
            (image,),
            dict(
                smooth, recompute_scale_factor=True, antialias=dict(mode='bilinear', antialias=True)
            ),
        ),
        'layer_norm rms_norm': ((x, [4]), {}),
        'linear': ((x, free(*ROWS)), dict(bias=ROW)),
        'linear_cross_entropy': ((x, free(*ROWS), CLASSES), {}),
        'local_response_norm': ((image, 2), {}),
        'margin_ranking_loss': ((free(4), ROW, SIGNS), {}),
        'multi_head_attention_forward': _attention(),
        'multi_margin_loss': ((x, CLASSES), dict(p=2)),
        'multilabel_margin_loss': ((x, CLASSES.repeat(4, 1)), {}),
        'one_hot': ((CLASSES,), dict(num_classes=6)),
        'pad': ((image, [1, 1, 1, 1]), dict(mode='reflect')),
        'pairwise_distance': ((x, y), dict(p=1, keepdim=True)),
        'pdist': ((x,), dict(p=1)),
        'prelu': ((x, free(4)), {}),
        'scaled_dot_product_attention': (
            (heads,) * 3,
            dict(is_causal=True, dropout_p=0.2, scale=2.0, attn_mask=fixed(3, 3)),
        ),
        'softplus': ((x,), dict(beta=2, threshold=0.1)),
        'threshold threshold_': ((x, 0.1, 2.0), {}),
        'triplet_margin_loss': ((x, y, shares), {}),
        'triplet_margin_with_distance_loss': (
            (x, y, shares),
            dict(distance_function=F.cosine_similarity),
        ),
        'unfold': ((image, 2), {}),
        'upsample': ((image,), smooth),
        'upsample_bilinear upsample_nearest': ((image,), sized),
        'binary_cross_entropy_with_logits hinge_embedding_loss kl_div': ((x, y), {}),
        'poisson_nll_loss multilabel_soft_margin_loss smooth_l1_loss soft_margin_loss': (
            (x, y),
            {},
        ),
        'alpha_dropout feature_alpha_dropout celu celu_ dropout elu elu_ glu normalize': ((x,), {}),
        'gumbel_softmax hardsigmoid hardswish hardtanh hardtanh_ leaky_relu leaky_relu_': (
            (x,),
            {},
        ),
        'log_softmax logsigmoid mish relu relu6 relu_ rrelu rrelu_ selu selu_ sigmoid': ((x,), {}),
        'silu softmax softmin softsign tanh tanhshrink': ((x,), {}),
    }


_TABLE = {name: entry for names, entry in _table().items() for name in names.split()}
_TABLE |= {name: _of_images(name) for name in EVERY_NAME if re.search(r'\dd', name)}
NAMES = [name for name in EVERY_NAME if name in _TABLE]


def optional_arguments(name):
    function = getattr(F, f'{name}_with_indices', getattr(F, name))
    parameters = inspect.signature(function).parameters if inspect.isfunction(function) else {}
    return {key for key, each in parameters.items() if each.default is not each.empty} - LEFT_OUT


def calls_of(name):
    """Pairs of positional and keyword arguments."""
    arguments, own = _TABLE[name]
    values = {key: GENERAL[key] for key in sorted(optional_arguments(name) & GENERAL.keys())} | own
    always = values.pop('always', {})
    options = (value if isinstance(value, dict) else {key: value} for key, value in values.items())
    return [(arguments, {**always, **more}) for more in ({}, *options)]


def fresh(arguments):
    """Copies that a function may change in place."""
    return tree_map_only(torch.Tensor, torch.clone, arguments)


def leaves(values):
    return [leaf for leaf in tree_leaves(values) if torch.is_tensor(leaf)]
