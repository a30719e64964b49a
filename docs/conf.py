import inspect
from importlib.metadata import version as installed_version

project = "bayescate"
release = installed_version(project)

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
default_role = "literal"
autodoc_member_order = "bysource"
# The annotations carry array shapes, which would bury the signatures.
autodoc_typehints = "none"
autodoc_class_signature = "separated"
autodoc_default_options = {"exclude-members": "__init__, __new__"}
# As parameters, several attributes can share one description.
napoleon_custom_sections = [("Attributes", "params_style")]


def keep_as_written(app, what, name, member, options, lines):
    """Napoleon would take whatever comes before a colon in a property's docstring for its type."""
    if what == "property":
        lines[:] = (inspect.getdoc(member) or "").splitlines()


def setup(app):
    app.connect("autodoc-process-docstring", keep_as_written, priority=900)
