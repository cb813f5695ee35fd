"""Shows live curves on a Visdom server."""

from runner_pkg.config.values import whole_number
from runner_pkg.errors import ConfigError
from runner_pkg.hooks.sink_hook import SinkHook
from runner_pkg.logs.sinks.visdom import VisdomSink
from runner_pkg.logs.sinks.visdom_client import Address
from runner_pkg.registry import HOOKS


@HOOKS.register_module()
class VisdomHook(SinkHook):
    """Draws a Visdom window for each loss, learning rate and metric.

    Args:
        server: It can hold a port, a path and `user:password@`.
        port: Used when `server` names none.
        env: Visdom's environment. By default it is the name of `work_dir`.
        interval: Steps between points.
    """

    def __init__(
        self,
        server: str = 'http://localhost',
        port: int = 8097,
        *,
        env: str | None = None,
        interval: int = 10,
    ) -> None:
        if whole_number('port', port) > 65535:
            raise ConfigError(f'port must be at most 65535, not {port}.')
        if env is not None and (not isinstance(env, str) or not env):
            raise ConfigError(f"env must be a name such as 'main', not {env!r}.")
        self.address = Address.parse(server, int(port))
        self.env = env
        super().__init__(VisdomSink(self.address, env), interval)
