"""Recipes: a tree of views as a YAML or JSON file. docs/recipes.md lists the keys.

Nothing here knows a particular view. The keys follow from the views' fields and tags, as _forms.py says. Only
_migration.py names views, since it keeps what release 0.2.0 meant by a file.
"""

from guideloom.views.recipes._reading import load_recipe
from guideloom.views.recipes._writing import save_recipe
