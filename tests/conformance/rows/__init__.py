"""The rows by name. Each subclass of `Job` in these modules is one: `FrozenTeacher` is
`frozen_teacher`."""

import re

from tests.conformance.job import Job
from tests.conformance.rows import (
    data,
    evaluation,
    hooks,
    libraries,
    loaders,
    losses,
    models,
    optimizers,
    recipes,
    state,
)

ROWS = {
    re.sub(r'(?<!^)(?=[A-Z])', '_', name).lower(): value
    for module in (
        models,
        losses,
        optimizers,
        hooks,
        state,
        data,
        evaluation,
        libraries,
        loaders,
        recipes,
    )
    for name, value in vars(module).items()
    if isinstance(value, type)
    and issubclass(value, Job)
    and value.__module__ == module.__name__
    and not name.endswith('Job')
}
