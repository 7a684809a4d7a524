"""The manual as a site: `make docs`."""

project = "beliefrl"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_title, html_show_copyright = "furo", "beliefrl", False
myst_heading_anchors = 3
autodoc_member_order, autodoc_typehints = "bysource", "description"
autodoc_typehints_description_target = "documented"
