"""Which events are a device's work, and of what kind."""

import json

import pytest

from runner_pkg.analysis.traces.analyze import analyze
from runner_pkg.analysis.traces.kinds import Kind, classify
from runner_pkg.analysis.traces.summary import BUSIEST, summarize

COLLECTIVES = [
    'ncclDevKernel_SendRecv(ncclDevKernelArgsStorage<4096ul>)',
    'void (anonymous namespace)::multimem_all_reduce_kernel<c10::BFloat16, 16>(c10::BFloat16*)',
    'void (anonymous namespace)::two_shot_all_reduce_kernel_inplace<float, 16, 8>(float**)',
    'c10d::symmetric_memory::barrier_kernel(unsigned int**, int, int, int, unsigned long)',
    'void vllm::cross_device_reduce_1stage<__half, 2>(vllm::RankData*)',
    'void tensorrt_llm::kernels::oneShotAllReduceKernel<half, 2>(AllReduceParams)',
    'void deep_ep::intranode::dispatch<8, 512>(int4*)',
    'c10d::nvshmem_extension::allToAllV(void*)',
    'void flashinfer::trtllm_mnnvl::twoshotAllreduceKernel<2>(Params)',
    'mscclKernel_Sum_float_Simple',
    'oneccl_allreduce_small',
]
COMPUTE = [
    'triton_poi_fused_all_gather_into_tensor_mul_0',
    'void flash_fwd_kernel<flash::Allreduce<4>, BlockAllReduce>(Params)',
    'void at::native::_scatter_gather_elementwise_kernel<128, 4>(int)',
    'void at::native::reduce_kernel<512, 1>(ReduceOp)',
    'small_gather_kernel',
]


@pytest.mark.parametrize('name', COLLECTIVES + COMPUTE)
def test_a_kernel_is_communication_only_if_it_is_a_collective(name):
    expected = Kind.COMMUNICATION if name in COLLECTIVES else Kind.COMPUTE
    assert classify(name, 'kernel', '0') == expected


def trace(tmp_path, *more, **header):
    """A step in which a hook takes most of the host's time."""
    events = [
        ('user_annotation', 'ProfilerStep#1', 0, 1000),
        ('cpu_op', 'aten::mm', 0, 50),
        ('user_annotation', 'hook: LoggerHook.after_train_iter', 100, 900),
        *more,
    ]
    spans = [dict(ph='X', cat=c, name=n, ts=t, dur=d, pid=1, tid=c) for c, n, t, d in events]
    (tmp_path / 'trace.json').write_text(json.dumps({**header, 'traceEvents': spans}))
    return tmp_path / 'trace.json'


def test_on_the_cpu_that_hook_is_a_finding(tmp_path):
    found = analyze(trace(tmp_path, deviceProperties=[]))
    assert found.findings[0].where == 'LoggerHook' and not found.traces[0].notes


@pytest.mark.parametrize(
    'events, header, note',
    [
        ([], dict(deviceProperties=[dict(name='A GPU')]), 'none of its kernels'),
        ([('cuda_runtime', 'cudaLaunchKernel', 10, 5)], {}, 'none of its kernels'),
        (
            [('mtia_ccp_events', 'job', 10, 990)],
            {},
            'not known here, of the category mtia_ccp_events',
        ),
    ],
)
def test_with_a_device_whose_work_is_unseen_it_is_not(tmp_path, events, header, note):
    found = analyze(trace(tmp_path, *events, **header))
    assert not found.findings and note in found.traces[0].notes[0]


def test_the_busiest_rows_are_the_kernels_where_there_are_any(tmp_path):
    assert 'LoggerHook' in summarize(trace(tmp_path), sort_by=BUSIEST, row_limit=1)
    table = summarize(trace(tmp_path, ('kernel', 'gemm', 10, 30)), sort_by=BUSIEST, row_limit=1)
    assert 'gemm' in table and 'LoggerHook' not in table
