"""Operators whose CUDA kernel raises under `torch.use_deterministic_algorithms`, by its docs."""

NONDETERMINISTIC = {
    *('avg_pool3d_backward', '_adaptive_avg_pool2d_backward', '_adaptive_avg_pool3d_backward'),
    *('adaptive_max_pool2d_backward', 'max_unpool2d', 'max_unpool3d'),
    *('fractional_max_pool2d_backward', 'fractional_max_pool3d_backward'),
    *(
        f'upsample_{mode}_backward'
        for mode in ('linear1d', 'bilinear2d', 'bicubic2d', 'trilinear3d')
    ),
    *(f'reflection_pad{axes}d_backward' for axes in (1, 2, 3)),
    *('grid_sampler_2d_backward', 'grid_sampler_3d_backward'),
    *('nll_loss2d_forward', '_ctc_loss_backward', 'histc', 'put_'),
}
