"""Recipes: a tree of views as a YAML or JSON file."""

from guideloom.views.recipes._reading import load_recipe, read_recipe
