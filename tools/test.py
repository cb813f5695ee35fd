"""The same as `runner-pkg test`."""

import sys

from runner_pkg.cli import main

if __name__ == '__main__':
    sys.exit(main(['test', *sys.argv[1:]]))
