"""Sphinx's settings for `make docs`."""

project = html_title = 'runner_pkg'
extensions = ['myst_parser']
html_theme = 'furo'
html_show_copyright = False
myst_heading_anchors = 3
highlight_language = 'none'
