"""A Griffe extension for the API reference: a view's arguments get plain types, as they do in `help`."""

import inspect
import re
from typing import Any

import griffe

from guideloom import View


class PlainSignatures(griffe.Extension):
    """Replaces each field's annotation, which holds its checks and marks, and drops the private fields."""

    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        if not cls.path.startswith("guideloom.views.") or cls.name.startswith("_") or not cls.decorators:
            return
        kind = griffe.dynamic_import(cls.path)
        if not issubclass(kind, View):
            return
        parameters = inspect.signature(kind).parameters
        for name, attribute in cls.attributes.items():
            if name in parameters:
                annotation = inspect.formatannotation(parameters[name].annotation)
                attribute.annotation = re.sub(r"(\w+\.)+|~", "", annotation)  # Without the modules' names.
            elif re.match(r"_\w", name):
                cls.del_member(name)
