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


HOST = (Kind.OPERATOR, Kind.RANGE, Kind.PYTHON, Kind.RUNTIME)
DEVICE = (Kind.COMPUTE, Kind.COMMUNICATION, Kind.TRANSFER)
# torch_npu gives its device tasks no category, so the reader supplies this one.
NPU_TASK = 'npu_task'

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
    'kernel': Kind.COMPUTE,
    'memcpy': Kind.TRANSFER,
    'memset': Kind.TRANSFER,
    'gpu_memcpy': Kind.TRANSFER,
    'gpu_memset': Kind.TRANSFER,
}
_NPU_COLLECTIVE_PROCESSES = ('HCCL', 'Communication')
# Counters and summaries that repeat the time of the tasks.
_NPU_SUMMARY_PROCESSES = ('Overlap Analysis', 'Step Trace', 'Python GC')
_COLLECTIVE = re.compile(r'(void )?(nccl|rccl|msccl|hcom_|hccl)', re.IGNORECASE)
_COPY = re.compile(r'(?i:memcpy|memset)|dma|SDMA|Copy(Host|Device)To|FillBuffer|__amd_rocclr_')
_NPU_CONTROL = re.compile(r'(EVENT|NOTIFY)[_ ](WAIT|RECORD|RESET)|PROFIL|PLACE_HOLDER', re.I)


def classify(name: str, category: str, process: str) -> Kind:
    category = category.lower()
    if process in _NPU_SUMMARY_PROCESSES:
        return Kind.IGNORED
    if process in _NPU_COLLECTIVE_PROCESSES:
        # The other events there are the parts of each collective.
        return Kind.COMMUNICATION if _COLLECTIVE.match(name) else Kind.IGNORED
    if process == 'Ascend Hardware' or category == NPU_TASK:
        return Kind.IGNORED if _NPU_CONTROL.match(name) else _kernel_kind(name)
    if process == 'CANN':
        return Kind.RUNTIME
    kind = _BY_CATEGORY.get(category, Kind.IGNORED)
    if kind == Kind.COMPUTE or process == 'CUDA functions':
        return _kernel_kind(name)
    return kind


def _kernel_kind(name: str) -> Kind:
    if _COLLECTIVE.match(name):
        return Kind.COMMUNICATION
    return Kind.TRANSFER if _COPY.match(name) else Kind.COMPUTE
