"""Each reach into the private parts of mmengine or torch, and each workaround for them."""
