"""Parts of a model, named by their paths with shell wildcards."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn

from runner_pkg.errors import ConfigError, suggest


def matching(
    model: nn.Module, patterns: str | Sequence[str]
) -> tuple[list[nn.Module], dict[str, nn.Parameter]]:
    """The layers that the patterns name; and the parameters that they name, or that are in those.

    A pattern that begins with `!` takes away from those before it.
    """
    layers = {path: layer for path, layer in model.named_modules(remove_duplicate=False) if path}
    parameters = dict(model.named_parameters(remove_duplicate=False))
    chosen: set[str] = set()
    for given in [patterns] if isinstance(patterns, str) else patterns:
        if not isinstance(given, str):
            raise ConfigError(f'a pattern is a path as text, not a {type(given).__name__}.')
        pattern, paths = given.removeprefix('!'), [*layers, *parameters]
        found = {p for p in paths if fnmatchcase(p, pattern) or fnmatchcase(p, f'{pattern}.*')}
        if not found:
            raise ConfigError(f"the model has no layer '{pattern}'.{suggest(pattern, paths)}")
        chosen = chosen - found if given.startswith('!') else chosen | found
    return (
        [layer for path, layer in reversed(layers.items()) if path in chosen],
        {path: parameter for path, parameter in parameters.items() if path in chosen},
    )
