import json

import pytest

from runner_pkg.analysis.traces.analyze import analyze

LOADER = 'enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__'


def span(name, start_us, duration_us, cat='user_annotation', tid=1):
    return dict(ph='X', name=name, cat=cat, pid=1, tid=tid, ts=start_us, dur=duration_us)


STEP = span('ProfilerStep#1', 0, 100)


@pytest.fixture
def run(tmp_path):
    def run(*ranks):
        for rank, events in enumerate(ranks):
            trace = {'distributedInfo': {'rank': rank}, 'traceEvents': events}
            (tmp_path / f'{rank}.json').write_text(json.dumps(trace))
        return analyze(tmp_path)

    return run


def places(analysis):
    return [(finding.cause, finding.where) for finding in analysis.findings]


def test_a_slow_loader_is_found_in_a_cpu_trace_and_counted_once(run):
    analysis = run([STEP, span('data_wait', 0, 50), span(LOADER, 1, 48, 'cpu_op')])
    (finding,) = analysis.findings
    assert analysis.traces[0].device is None
    assert (finding.cause, finding.share, finding.speedup_range[1]) == ('data_loading', 0.5, 2)
    assert finding.cfg_options == {'train_dataloader.num_workers': 2}


def test_a_loader_that_has_workers_gets_no_number_that_might_be_lower(run):
    loader = LOADER.replace('SingleProcess', 'MultiProcessing')
    (finding,) = run([STEP, span(loader, 0, 50)]).findings
    assert (finding.cause, finding.cfg_options) == ('data_loading', {})


def test_a_trace_with_no_steps_is_judged_over_its_whole_length(run):
    (finding,) = run([span(LOADER, 0, 25), span('aten::mm', 25, 75, 'cpu_op')]).findings
    assert finding.share == 0.25


def test_short_waits_are_no_finding(run):
    assert not run([STEP, span(LOADER, 0, 3), span('hook: A.after_train_iter', 90, 3)]).findings


def test_waits_while_the_device_computes_are_no_finding(run):
    waits = [span(LOADER, 0, 40), span('hook: LoggerHook.after_train_iter', 50, 40)]
    assert not run([STEP, *waits, span('gemm', 0, 99, 'kernel', 7)]).findings


def test_a_hook_is_judged_over_all_windows_of_its_rank(tmp_path):
    for number, events in enumerate([[STEP, span('hook: Once.before_train_iter', 0, 60)], [STEP]]):
        trace = {'distributedInfo': {'rank': 0}, 'traceEvents': events}
        (tmp_path / f'{number}.json').write_text(json.dumps(trace))
    assert analyze(tmp_path).findings[0].share == pytest.approx(0.3)


def test_a_heavy_hook_is_named_by_its_class_over_all_stages(run):
    hooks = [
        span('hook: Slow.before_train_iter', 0, 20),
        span('hook: Slow.after_train_iter', 30, 30),
        span(LOADER, 30, 30),
        span('hook: ProfilerHook.after_train_iter', 60, 40),
    ]
    analysis = run([STEP, *hooks])
    assert places(analysis) == [('hook', 'Slow')]
    assert analysis.findings[0].speedup == 2


@pytest.mark.parametrize(
    ('compute', 'exchange'),
    [
        (('gemm', 'kernel'), ('ncclDevKernel_AllReduce', 'kernel')),
        (('aten::mm', 'cpu_op'), ('gloo:all_reduce', 'user_annotation')),
    ],
)
def test_the_rank_that_waits_least_is_the_straggler(run, compute, exchange):
    def rank(work_us, exchange_from_us):
        work = span(compute[0], 0, work_us, compute[1], 7)
        wait = span(exchange[0], exchange_from_us, 100 - exchange_from_us, exchange[1], 8)
        return [STEP, work, wait]

    assert places(run(rank(50, 50), rank(97, 97))) == [('straggler', 'rank 1')]
    assert places(run(rank(50, 50), rank(52, 52))) == [('communication', 'collectives')]
    assert not run(rank(97, 50), rank(97, 50)).findings


def test_ranks_that_take_turns_at_being_late_are_no_stragglers(run):
    def rank(*waits_us):
        steps = [span(f'ProfilerStep#{n}', 100 * n, 100) for n in range(len(waits_us))]
        waits = [span('gloo:all_reduce', 100 * n, wait, tid=2) for n, wait in enumerate(waits_us)]
        return steps + waits

    jitter = run(rank(70, 1, 60, 1), rank(1, 20, 1, 1))
    assert [step.communication_us for step in jitter.traces[0].steps] == [70, 1, 60, 1]
    assert not jitter.findings
    assert places(run(rank(30, 25, 35, 30), rank(1, 2, 1, 1))) == [('straggler', 'rank 1')]


def test_annotations_on_the_device_are_neither_steps_nor_busy_time(run):
    echo = span('ProfilerStep#1', 0, 500, 'gpu_user_annotation', 7)
    (trace,) = run([STEP, echo, span('Cijk_Ailk_Bljk', 10, 20, 'kernel', 7)]).traces
    assert (len(trace.steps), trace.device.span_us, trace.device.idle_us) == (1, 20, 0)


def test_an_npu_trace_is_a_bare_list_with_times_as_strings(tmp_path):
    processes = {1: 'Python', 2: 'Ascend Hardware', 3: 'HCCL', 4: 'Overlap Analysis'}
    spans = [
        (1, 'ProfilerStep#1', '00.000', 90),
        (2, 'aclnnMatmul', '10.125', 20),
        (2, 'EVENT_WAIT', '30.125', 60),
        (2, 'MEMCPY_ASYNC', '50.251', 5),
        (3, 'hcom_allReduce__1', '20.125', 20),
        (4, 'Free', '00.000', 90),
    ]
    events = [
        dict(ph='X', name=name, pid=pid, tid=0, ts=f'17150000000000{start}', dur=duration)
        for pid, name, start, duration in spans
    ]
    for pid, name in processes.items():
        events.append(dict(ph='M', name='process_name', pid=pid, args={'name': name}))
    folder = tmp_path / 'host_1_2_ascend_pt' / 'ASCEND_PROFILER_OUTPUT'
    folder.mkdir(parents=True)
    (folder / 'trace_view.json').write_text(json.dumps(events))
    (trace,) = analyze(tmp_path).traces
    device = trace.device
    assert (trace.rank, trace.steps[0].duration_us) == (None, 90)
    assert (device.span_us, device.idle_us, device.compute_us) == (45.126, 10.126, 20)
    assert (device.non_compute_us, device.comm_overlap_pct) == (15, 50)


@pytest.mark.parametrize(
    'operator, transfer, cause',
    [
        ('aten::item', 'DtoH (Device -> Pageable)', 'device_sync'),
        ('aten::to', 'HtoD (Pageable -> Device)', 'blocking_copy'),
    ],
)
def test_the_line_of_a_wait_for_the_device_is_named(run, operator, transfer, cause):
    analysis = run(
        [
            STEP,
            span('ampere_sgemm_128x64_nn', 0, 40, 'kernel', tid=7),
            span(f'Memcpy {transfer}', 40, 1, 'gpu_memcpy', tid=7),
            span('train.py(31): step', 1, 60, 'python_function'),
            span('torch/_tensor.py(5): helper', 2, 50, 'python_function'),
            span(operator, 3, 40, 'cpu_op'),
            span('cudaStreamSynchronize', 4, 38, 'cuda_runtime'),
        ]
    )
    use = analysis.traces[0].use
    assert places(analysis) == [(cause, 'step (train.py:31)')] and (use.limit, use.busy) == (
        'host',
        0.4,
    )
    assert use.unused[:2] == ('mixed precision', 'TF32')


def test_a_straggler_that_changes_with_the_step_is_not_called_traffic(run):
    def rank(number):
        steps = [span(f'ProfilerStep#{n}', 100 * n, 100) for n in range(4)]
        waits = [
            span('gloo:all_reduce', 100 * n, 60 if n % 2 == number else 2, tid=2) for n in range(4)
        ]
        return steps + waits

    assert places(run(rank(0), rank(1))) == [('straggler', 'another rank in each step')]


@pytest.mark.parametrize(
    'kernel, is_advised',
    [
        ('sm80_xmma_gemm_f32f32_f32f32_f32_tn_n_tilesize128x128x8', True),
        ('cutlass_80_simt_sgemm_256x128_8x4_nn_align1', True),
        ('sm80_xmma_gemm_f32f32_tf32f32_f32_tn_n_tilesize128x128x16', False),
        ('volta_sgemm_128x64_nn', False),
    ],
)
def test_tf32_is_advised_for_float32_products_on_a_gpu_that_has_it(run, kernel, is_advised):
    use = run([STEP, span(kernel, 0, 40, 'kernel', tid=7)]).traces[0].use
    assert ('TF32' in use.unused) == is_advised


def test_an_exchange_between_experts_is_communication_and_other_large_kernels_are_listed(run):
    lengths = {'sm90_gemm': 30, 'void dpsk::ep::internode::dispatch<8>()': 40, 'swap': 28, 'x': 2}
    events, start = [STEP], 0
    for name, length in lengths.items():
        events.append(span(name, start, length, 'kernel', tid=7))
        start += length
    (trace,) = run(events).traces
    assert trace.device.communication_us == 40
    assert [kernel.name for kernel in trace.unknown_kernels] == ['swap']
