"""Each reach into the private parts of mmengine or torch, and each workaround for them."""

from runner_pkg.compat.private import require_essentials

require_essentials()
