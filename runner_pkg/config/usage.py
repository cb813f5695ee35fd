"""Which top-level names a config's files assign and read, and so which of them do nothing."""

import ast
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from runner_pkg.config.keys import KEYS
from runner_pkg.config.own_code import OwnCode

# Names that other trainers read at the top level, and the key that does their work here.
HOMES = {
    'max_epochs': 'train_cfg.max_epochs',
    'epochs': 'train_cfg.max_epochs',
    'max_iters': 'train_cfg.max_iters',
    'val_interval': 'train_cfg.val_interval',
    'seed': 'randomness.seed',
    'batch_size': 'train_dataloader.batch_size',
    'num_workers': 'train_dataloader.num_workers',
    'optimizer': 'optim_wrapper.optimizer',
    'lr': 'optim_wrapper.optimizer.lr',
    'scheduler': 'param_scheduler',
    'lr_scheduler': 'param_scheduler',
    'gradient_accumulation_steps': 'optim_wrapper.accumulative_counts',
    'accumulate_grad_batches': 'optim_wrapper.accumulative_counts',
    'clip_grad': 'optim_wrapper.clip_grad',
    'accumulative_counts': 'optim_wrapper.accumulative_counts',
}
_FOR_AMP = ('amp', 'fp16')
# In a saved config, it is followed by the variables whose values have been filled in.
APPLIED = '# Already applied: '


@dataclass(frozen=True)
class _File:
    path: str
    assigned: dict[str, object]  # each name's value, or its source
    read: set[str]


@dataclass
class Usage:
    """`files` has a config before its bases. `remarks` are on how the files are written."""

    files: list[_File] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    code: OwnCode = field(default_factory=OwnCode)

    def add_python(self, path: str, text: str) -> None:
        tree = self.code.trees[os.path.abspath(path)] = ast.parse(text)
        read = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        names = (node for node in ast.walk(tree) if isinstance(node, ast.Name))
        read |= {node.id for node in names if isinstance(node.ctx, ast.Load)}
        assigned: dict[str, object] = {
            target.id: getattr(node.value, 'value', None)
            if isinstance(node.value, ast.Constant)
            else ast.unparse(node.value)
            for node in tree.body
            if isinstance(node, ast.Assign)
            for target in node.targets
            if isinstance(target, ast.Name)
        }
        for names in re.findall(f'^{APPLIED}(.*)', text, re.MULTILINE):
            read.update(names.replace(',', ' ').split())
        if os.path.exists(os.path.join(os.path.dirname(path), 'run.json')):  # a run has saved it
            read.update(assigned)
        self._add(_File(path, assigned, read))

    def add_text(self, path: str, text: str) -> None:
        """Of the files that mmengine has read: a name is read unless it is being given a value."""
        self._add(_File(path, {}, set(re.findall(r'\b(\w+)\b(?!["\']? *[=:](?!=))', text))))

    def add_data(self, path: str, text: str, content: Mapping[str, Any]) -> None:
        """Of a YAML or JSON file. A YAML anchor is a use."""
        read = {*re.findall(r'_base_\.(\w+)', text), *re.findall(r'^(\w+): *&', text, re.MULTILINE)}
        self._add(_File(path, dict(content), read))

    def _add(self, file: _File) -> None:
        if all(each.path != file.path for each in self.files):
            self.files.append(file)

    def idle_settings(self, settings: Mapping[str, Any]) -> list[str]:
        """A complaint for each top-level name that looks like a setting and changes nothing."""
        shadows = self._shadows(settings)
        warnings = list(shadows.values())
        for name in [n for n in settings if n not in shadows and not self.is_read(n, settings)]:
            value = settings[name]
            if name in _FOR_AMP and value and 'Amp' not in str(_at(settings, 'optim_wrapper.type')):
                advice = "optim_wrapper.type='AmpOptimWrapper'"
            elif name in HOMES and value is not None and _at(settings, HOMES[name]) != value:
                advice = HOMES[name]
            else:
                continue
            warnings.append(
                f"nothing in the config reads '{name}'. Set {advice}; or if your own code reads "
                'it, move it into hparams.'
            )
        return warnings

    def applied(self, settings: Mapping[str, Any]) -> list[str]:
        """The variables that would seem to do nothing once their uses are filled in."""
        names = [name for name in settings if name in (*HOMES, *_FOR_AMP)]
        return [n for n in names if self.is_read(n, settings) and not _is_in_force(n, settings)]

    def is_read(self, name: str, settings: Mapping[str, Any]) -> bool:
        """Of a config that was not read from files, only the values can show that."""
        if self.files or name in KEYS:
            return any(name in file.read for file in self.files)
        return _is_in_another_key(name, settings)

    def _shadows(self, settings: Mapping[str, Any]) -> dict[str, str]:
        """A complaint for each variable that a config sets after its base has used its own."""
        found, read = {}, set()
        for index, file in enumerate(self.files):
            read |= file.read
            for name in file.assigned.keys() - read - KEYS.keys():
                if _is_in_force(name, settings):
                    continue
                for base in self.files[index + 1 :]:
                    value = file.assigned[name]
                    if name in base.read and base.assigned.get(name, value) != value:
                        found[name] = (
                            f"'{name}' changes nothing: {base.path} has used its own value by "
                            f'then. Set the keys that take it, or pass --cfg-options {name}=...'
                        )
        return found


def _is_in_force(name: str, settings: Mapping[str, Any]) -> bool:
    """Whether the key that takes a variable has been given the same value."""
    if name in HOMES:
        return bool(_at(settings, HOMES[name]) == settings.get(name))
    return _is_in_another_key(name, settings)


def _is_in_another_key(name: str, settings: Mapping[str, Any]) -> bool:
    return any(_holds(settings[key], name, settings.get(name)) for key in settings if key != name)


def _at(settings: Any, path: str) -> Any:
    for key in path.split('.'):
        settings = settings.get(key) if isinstance(settings, Mapping) else None
    return settings


def _holds(tree: Any, name: str, value: Any) -> bool:
    """A number counts only under the same name."""
    if type(tree) in (list, tuple):
        tree = {index: item for index, item in enumerate(tree[:64]) if isinstance(item, Mapping)}
    for key, item in tree.items() if isinstance(tree, Mapping) else ():
        is_a_candidate = key == name or isinstance(value, Mapping)
        is_same = is_a_candidate and type(item) is type(value) and repr(item) == repr(value)
        if is_same or _holds(item, name, value):
            return True
    return False
