"""Where log records go. A sink of your own subclasses `Sink`."""

from runner_pkg.logs.sinks.base import Record, Sink, SinkContext

__all__ = ['Record', 'Sink', 'SinkContext']
