"""The same as `runner-pkg train`."""

import sys

from runner_pkg.cli import main

if __name__ == '__main__':
    sys.exit(main(['train', *sys.argv[1:]]))
