"""From a live Python stack to the few frames of it that a user can act on."""

import glob
import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum, auto
from functools import cache
from types import CodeType, FrameType, ModuleType
from typing import NamedTuple

from runner_pkg.analysis.timeline import COMPILING, Site
from runner_pkg.profiling import source

MAX_OWN_FRAMES, MAX_LIBRARY_FRAMES = 6, 4
_STDLIB = sysconfig.get_paths()['stdlib']
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PROBES = (
    *('runner_pkg.profiling', 'runner_pkg.timer', 'runner_pkg.loops.wrapper_timing'),
    *('runner_pkg.compat.loader_events', 'runner_pkg.compat.dynamo', 'runner_pkg.compat.optim'),
    *('runner_pkg.compat.collectives', 'runner_pkg.compat.loader_tasks'),
)
_TOOLS = (
    *('torch', 'numpy', 'PIL', 'scipy', 'pandas', 'cv2', 'sklearn', 'matplotlib', 'h5py', 'tqdm'),
    *('tensorboard', 'tensorboardX', 'wandb', 'google', 'rich', 'addict', 'yaml', 'sympy'),
    *('pyarrow', 'safetensors', 'torchmetrics', 'librosa', 'skimage', 'mmengine', 'psutil'),
)
_FRAMEWORKS = (
    *('lightning', 'pytorch_lightning', 'lightning_fabric', 'lightning_utilities', 'accelerate'),
    *('transformers.trainer', 'transformers.utils', 'transformers.modeling_layers', 'ignite'),
    *('mmengine.runner', 'mmengine.model', 'mmengine.optim', 'mmengine.dataset'),
    *('mmengine.registry', 'torch.nn.modules.module', 'torch.nn.modules.container'),
    *('torch.nn.parallel', 'torch.utils._contextlib', 'torch.amp', 'torch._dynamo.eval_frame'),
    *('torch._compile', 'torch.utils.data.dataloader', 'torch.utils.data._utils.fetch'),
    *('torch.utils.data._utils.worker', 'torch.optim.optimizer', 'torch.optim.lr_scheduler'),
    *('torch.overrides', 'torch.utils.checkpoint', 'contextlib', 'IPython', 'ipykernel'),
)


class _Kind(Enum):
    OWN = auto()  # the user's
    LIBRARY = auto()  # a model or a transform from timm, torchvision and the like
    TOOL = auto()  # torch, numpy, Python's own library: only the call into it is named
    FRAMEWORK = auto()  # what merely calls the others
    HIDDEN = auto()  # our probes
    RUNNER = auto()  # the rest of this package, above which nothing is of interest


class Path(NamedTuple):
    """`frames` are (code, offset of the instruction, whether it is the user's), innermost first."""

    frames: tuple[tuple[CodeType, int, bool], ...]
    call: str
    modules: frozenset[str]

    def described(self) -> Site:
        frames = [source.frame_at(*each) for each in reversed(self.frames)]
        call = self.call or (source.callee_at(*self.frames[0][:2]) if self.frames else '')
        return Site(frames, call, sorted(self.modules))


class _Code(NamedTuple):
    kind: _Kind
    call: str  # its name as a call
    module: str  # the first two names
    code: CodeType  # held, so that no other object gets its id


# By id, since the hash of a code object is worked out anew each time.
_known: dict[int, _Code] = {}


def is_own(path: str, module: str) -> bool:
    return _kind(path, module) is _Kind.OWN


def is_model_code(frame: FrameType) -> bool:
    """The user's, or that of a library of models or transforms."""
    return _about(frame).kind in (_Kind.OWN, _Kind.LIBRARY)


def is_tool(frame: FrameType) -> bool:
    """torch's own layers and functions, numpy and the like."""
    return _about(frame).kind is _Kind.TOOL


def is_runners(frame: FrameType) -> bool:
    return _about(frame).kind in (_Kind.RUNNER, _Kind.HIDDEN)


def own_modules() -> Iterator[tuple[str, str, ModuleType]]:
    """The user's imported modules, each after its name and its file."""
    for name, module in list(sys.modules.items()):
        path = getattr(module, '__dict__', {}).get('__file__')
        if isinstance(path, str) and path.endswith('.py') and is_own(path, name):
            yield name, path, module


def _is_installed(path: str, module: str) -> bool:
    """Whether an installer has put it there, as its RECORD says. An editable install lists none
    of its project's files."""
    if 'site-packages' in path or 'dist-packages' in path:  # too many records to read
        return True
    inside = module.replace('.', os.sep)
    root, found, rest = path.rpartition(f'{os.sep}{inside}')
    return bool(found) and f'{inside}{rest}'.replace(os.sep, '/') in _files_installed_in(root)


@cache
def _files_installed_in(folder: str) -> frozenset[str]:
    """It runs in a signal's handler, where importlib.metadata's lazy imports would not be safe."""
    files: set[str] = set()
    for record in glob.glob(os.path.join(glob.escape(folder), '*.dist-info', 'RECORD')):
        with suppress(OSError), open(record, encoding='utf-8', errors='replace') as rows:
            files.update(row.partition(',')[0] for row in rows)
    return frozenset(files)


def _kind(path: str, module: str) -> _Kind:
    if path.startswith(_PACKAGE):
        if module.startswith(_PROBES):
            return _Kind.HIDDEN
        return _Kind.OWN if module.startswith('runner_pkg.examples') else _Kind.RUNNER
    installed = _is_installed(path, module)
    typed = path.startswith(('<ipython', '<stdin', '<python-input')) or module == '__main__'
    generated = (path.startswith('<') and not typed) or 'torchinductor' in path
    if not (installed or generated or path.startswith(_STDLIB)):
        return _Kind.OWN
    if any(module == name or module.startswith(f'{name}.') for name in _FRAMEWORKS):
        return _Kind.FRAMEWORK
    return _Kind.LIBRARY if installed and module.split('.')[0] not in _TOOLS else _Kind.TOOL


def _about(frame: FrameType) -> _Code:
    code = frame.f_code
    if id(code) not in _known:
        module = str(frame.f_globals.get('__name__'))
        names = module.split('.')
        call = f'{names[0]}.{source.function_of(code)}'
        if module == 'torch._tensor' and code.co_name == 'wrapped':  # around `**` and its like
            call = 'an operator on tensors'
        short = COMPILING if module == 'torch._dynamo.convert_frame' else '.'.join(names[:2])
        _known[id(code)] = _Code(_kind(code.co_filename, module), call, short, code)
    return _known[id(code)]


def path_of(frame: FrameType | None) -> Path:
    """`call` is the way into the tool that is running, and `modules` are all the tools and
    frameworks below the user's deepest line."""
    frames: list[tuple[CodeType, int, bool]] = []
    modules, call, settled, own = set(), '', False, 0
    while frame is not None and own < MAX_OWN_FRAMES:
        kind, name, module, _ = _about(frame)
        if kind is _Kind.RUNNER or module == 'runpy':
            break
        if kind is _Kind.OWN:
            frames.append((frame.f_code, frame.f_lasti, True))
            own += 1
        elif own or kind is _Kind.HIDDEN:
            pass
        elif kind is _Kind.LIBRARY:
            if len(frames) < MAX_LIBRARY_FRAMES:
                frames.append((frame.f_code, frame.f_lasti, False))
        else:
            if not (frames or settled) and (kind is _Kind.TOOL or not call):
                call = name
            if not frames or kind is _Kind.TOOL:
                modules.add(module)
            settled = settled or kind is _Kind.FRAMEWORK
        frame = frame.f_back
    return Path(tuple(frames), call, frozenset(modules))
