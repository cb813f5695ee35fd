"""The models and datasets that the example configs use. Importing this package registers them."""

from runner_pkg.examples import images, mnist, text

__all__ = ['images', 'mnist', 'text']
