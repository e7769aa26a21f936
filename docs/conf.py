"""Sphinx configuration. The build runs the tutorials, and needs no network if SPOTFIELD_DATA has their data."""

import os
from importlib.metadata import version as installed_version

project = "spotfield"
author = "The spotfield developers"
copyright = author
version = release = installed_version(project)

extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
exclude_patterns = ["_build", "**/.ipynb_checkpoints"]
default_role = "literal"

autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
napoleon_google_docstring = False
# Returns sections are prose, which napoleon would otherwise read as a type.
napoleon_custom_sections = [("Returns", "notes_style")]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "force"
# The pancreas cannot be downloaded.
nb_execution_excludepatterns = [] if "SPOTFIELD_DATA" in os.environ else ["*clean-counts*", "*near-a-tumour*"]
nb_execution_in_temp = True
nb_execution_raise_on_error = True
nb_execution_timeout = 600
nb_output_stderr = "remove"

html_theme = "furo"
html_title = project
