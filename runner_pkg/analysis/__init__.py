"""Pure functions of saved files. Nothing here imports torch."""

from runner_pkg.analysis.evidence import Evidence, about
from runner_pkg.analysis.finding import Finding
from runner_pkg.analysis.rules import rule

__all__ = ['Evidence', 'Finding', 'about', 'rule']
