"""What an event stands for, in each of the formats that the profilers have written."""

import re
from enum import IntEnum


class Kind(IntEnum):
    IGNORED = 0
    OPERATOR = 1
    RANGE = 2
    PYTHON = 3
    RUNTIME = 4
    COMPUTE = 5
    COMMUNICATION = 6
    TRANSFER = 7
    WORKER = 8


HOST = (Kind.OPERATOR, Kind.RANGE, Kind.PYTHON, Kind.RUNTIME)
DEVICE = (Kind.COMPUTE, Kind.COMMUNICATION, Kind.TRANSFER)
# torch_npu gives its device tasks no category, so the reader supplies this one.
NPU_TASK = 'npu_task'
# The category of what ProfilerHook has recorded in loader workers.
LOADER_WORKER = 'loader_worker'

# Absent on purpose: gpu_user_annotation and cuda_sync, which are neither steps nor busy time.
_BY_CATEGORY = {
    '': Kind.OPERATOR,
    'operator': Kind.OPERATOR,
    'cpu_op': Kind.OPERATOR,
    'user_annotation': Kind.RANGE,
    'python_function': Kind.PYTHON,
    'runtime': Kind.RUNTIME,
    'cuda_runtime': Kind.RUNTIME,
    'cuda_driver': Kind.RUNTIME,
    'xpu_runtime': Kind.RUNTIME,
    'privateuse1_runtime': Kind.RUNTIME,
    'overhead': Kind.RUNTIME,
    LOADER_WORKER: Kind.WORKER,
    'kernel': Kind.COMPUTE,
    'memcpy': Kind.TRANSFER,
    'memset': Kind.TRANSFER,
    'gpu_memcpy': Kind.TRANSFER,
    'gpu_memset': Kind.TRANSFER,
}
_NPU_COLLECTIVE_PROCESSES = ('HCCL', 'Communication')
# Counters and summaries that repeat the time of the tasks.
_NPU_SUMMARY_PROCESSES = ('Overlap Analysis', 'Step Trace', 'Python GC')
_COLLECTIVE = re.compile(
    r'(?<![a-z])(?i:[nrhmx]ccl|msccl|cncl|oneccl|hcom_|(nv|roc)shmem|deep_?ep::|multimem_'
    r'|all_?(reduce|gather|to_?all|2all)|reduce_?scatter|cross_device_reduce'
    r'|ep::(inter|intra)node|hybrid_ep::|(barrier|put_signal|wait_signal)_kernel)'
    r'|All(?i:reduce|gather|toall)|Reduce[Ss]catter'
)
# What a compiler makes is named after the operators around it, collectives among them.
_GENERATED = re.compile(r'triton_(poi|red|per|tem|for)_')
_ARITHMETIC = re.compile(
    r'at::|at_cuda|c10::|cudnn|cublas|cutlass|cusparse|cub::|thrust::|triton_|nvjet|xmma|Cijk_|miopen'
    r'|gem[mv]|mat_?mul|conv|[dw]grad|winograd|fft|flash|fmha|attn|attention|norm|softmax|pool'
    r'|elementwise|reduce|embedding|fbgemm|index|adam|nchw|nhwc|transpose',
    re.IGNORECASE,
)
_TEMPLATE_OR_ARGUMENTS = re.compile(r'[<(].*')
# Categories that hold no work of a device. Any other that is not in the table above may.
_HARMLESS = re.compile(
    r'gpu_user_annotation|cuda_sync|trace|.*(cpu|host|python|profiler|annotation|runtime|driver).*'
    r'|(en|de)queue|async.*|ac2g|fwdbwd|external_correlation|gc|net|op'
)
_COPY = re.compile(r'(?i:memcpy|memset)|dma|SDMA|Copy(Host|Device)To|FillBuffer|__amd_rocclr_')
_NPU_CONTROL = re.compile(r'(EVENT|NOTIFY)[_ ](WAIT|RECORD|RESET)|PROFIL|PLACE_HOLDER', re.I)


def classify(name: str, category: str, process: str) -> Kind:
    category = category.lower()
    if process in _NPU_SUMMARY_PROCESSES:
        return Kind.IGNORED
    if process in _NPU_COLLECTIVE_PROCESSES:
        # The other events there are the parts of each collective.
        return Kind.COMMUNICATION if _is_collective(name) else Kind.IGNORED
    if process == 'Ascend Hardware' or category == NPU_TASK:
        return Kind.IGNORED if _NPU_CONTROL.match(name) else _kernel_kind(name)
    if process == 'CANN':
        return Kind.RUNTIME
    kind = _BY_CATEGORY.get(category, Kind.IGNORED)
    if kind == Kind.COMPUTE or process == 'CUDA functions':
        return _kernel_kind(name)
    return kind


def is_unknown(category: str, process: str) -> bool:
    """Whether `classify` leaves out events that may be the work of a device."""
    if process in (*_NPU_SUMMARY_PROCESSES, *_NPU_COLLECTIVE_PROCESSES, 'Ascend Hardware', 'CANN'):
        return False
    category = category.lower()
    return category not in (*_BY_CATEGORY, NPU_TASK) and not _HARMLESS.fullmatch(category)


def is_known_to_compute(kernel: str) -> bool:
    """Any other kernel that is no collective or copy only counts as compute for want of a kind."""
    return bool(_ARITHMETIC.search(kernel))


def _is_collective(name: str) -> bool:
    """By the function's own name: its template arguments may name a reduction inside one block."""
    own = _TEMPLATE_OR_ARGUMENTS.sub('', name.replace('(anonymous namespace)', ''))
    return bool(_COLLECTIVE.search(own)) and not _GENERATED.match(own)


def _kernel_kind(name: str) -> Kind:
    if _is_collective(name):
        return Kind.COMMUNICATION
    return Kind.TRANSFER if _COPY.match(name) else Kind.COMPUTE
