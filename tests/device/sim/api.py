"""`torch.sim`: what `torch.cuda` offers, and below that the controls for tests."""

from contextlib import contextmanager

import torch

from tests.device.sim.memory import aborts, usages
from tests.device.sim.queue import (
    DEVICES,
    Event,
    Stream,
    context,
    current,
    default_streams,
    index_of,
    stream_of,
)


class Api:
    generator = torch.Generator()
    Stream = Stream
    aborts = aborts  # the threads that have freed pinned memory after a fault

    def is_available(self):
        return True

    is_initialized = is_available

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return DEVICES

    def current_device(self):
        return current()['device']

    def set_device(self, device):
        current()['device'] = index_of(device)

    @contextmanager
    def device(self, device):
        before = self.current_device()
        self.set_device(device)
        try:
            yield
        finally:
            self.set_device(before)

    def current_stream(self, device=None):
        return stream_of(device)

    @contextmanager
    def stream(self, stream):
        before, current()['streams'][stream.device] = stream_of(stream.device), stream
        try:
            yield
        finally:
            current()['streams'][stream.device] = before

    def is_current_stream_capturing(self):
        return context.capturing is not None and current() is self._capturer

    def synchronize(self, device=None):
        stream_of(device).wait('synchronize')

    def manual_seed_all(self, seed):
        self.generator.manual_seed(seed + 1)  # other numbers than the host's, as on a GPU
        self._of_dropout = None

    def get_rng_state(self, device=None):
        context.check()
        return self.generator.get_state()

    def set_rng_state(self, state, device=None):
        self.generator.set_state(state)
        self._of_dropout = None

    def get_device_capability(self, device=None):
        return 8, 0

    def mem_get_info(self, device=None):
        usage = usages[index_of(device)]
        total = usage.limit or 1 << 30
        return total - usage.reserved, total

    def memory_reserved(self, device=None):
        return usages[index_of(device)].reserved

    def empty_cache(self):
        for usage in usages:
            usage.cached.clear()

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def is_bf16_supported(self):
        return self.has_bfloat16

    def reset(self):
        context.reset()
        aborts.clear()
        self.set_device(0)
        self.empty_cache()
        for stream, usage in zip(default_streams, usages, strict=True):
            stream.reset()
            usage.limit, usage.peak = None, usage.allocated
        self.has_bfloat16, self.Event, self._of_dropout = True, Event, None
        self.memory_allocated = lambda device=None: usages[index_of(device)].allocated
        self.max_memory_allocated = lambda device=None: usages[index_of(device)].peak

    def be_bare(self):
        """Like a device that has neither events nor figures of its memory."""
        del self.Event, self.memory_allocated, self.max_memory_allocated

    def limit_memory(self, size_bytes):
        usage = usages[self.current_device()]
        usage.limit = usage.allocated + size_bytes

    def slow_down(self, op_s):
        context.op_s = op_s

    def work(self, seconds, device=None):
        """A kernel that takes this long."""
        stream_of(device).add(seconds)

    def trip(self):
        """A kernel that fails when the device gets to it."""
        context.fails_at = stream_of().add(0.0)

    def recurrent_dropout(self, tensor):
        """As in cuDNN, it has a state of its own, which is drawn anew once the generator is set."""
        if self._of_dropout is None:
            seed = int(torch.randint(1 << 30, (), generator=self.generator))
            self._of_dropout = torch.Generator().manual_seed(seed)
        kept = torch.rand(tensor.shape, generator=self._of_dropout) < 0.5
        return tensor * kept.to(tensor.device)

    @contextmanager
    def capture(self):
        """As `torch.cuda.graph`, but the kernels run at once and are never replayed."""
        self.synchronize()
        context.capturing, self._capturer = set(), current()
        try:
            yield
        finally:
            broken_by, context.capturing = context.capturing, None
        if broken_by:
            raise RuntimeError(f'sim error: the capture was broken by {sorted(broken_by)}')

    @property
    def events_recorded(self):
        return context.events

    @contextmanager
    def counting_syncs(self):
        """Gives the list of the host's waits, which grows until the block ends."""
        context.syncs = []
        try:
            yield context.syncs
        finally:
            context.syncs = []


api = Api()
