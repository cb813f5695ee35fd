"""A simulated accelerator. Importing this makes `device='sim'` a real device of torch's.

Its tensors are plain `torch.Tensor`s whose memory is the host's, and torch's CPU kernels work on
them. What it imitates is the rest of a GPU: see `torch.sim`, in api.py. It proves logic, never
speed. It needs torch 2.10, and cannot be taken out of a process again. torch gives it a thread for
backward on device 0 alone, so device 1 needs `torch.autograd.set_multithreading_enabled(False)`.
"""

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.device.sim import kernels, memory
from tests.device.sim.api import api

_setup_privateuseone_for_python_backend('sim', api)
kernels.register()
memory.do_without_an_allocator()
torch.sim.reset()
