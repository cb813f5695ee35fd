import sys

from runner_pkg.cli import main

sys.exit(main())
