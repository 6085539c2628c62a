"""Chat templates: choosing the templates of a build, and running them in Jinja's sandbox."""

import json
import os
import re
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from guideloom._core import require
from guideloom.errors import RecordError

_TODAY = datetime(2025, 1, 1)  # For templates that print the date. The real one would change the ids from day to day.
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_COUNTERS = frozenset(("first", "last", "index", "index0", "length"))

PLAIN_REASONING = "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
PLAIN_TEMPLATE = (
    "{% if tools %}tools:\n{{ tools | tojson }}\n\n{% endif %}"
    "{% for message in messages %}{{ message.role }}:\n"
    "{% if message.role == 'assistant' %}{% generation %}" + PLAIN_REASONING + "{{ message.content or '' }}"
    "{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}{{ eos_token }}{% endgeneration %}"
    "{% else %}{{ message.content or '' }}{% endif %}"
    "{% if not loop.last %}{{ '\\n\\n' }}{% endif %}{% endfor %}"
)
_PLAIN_PROMPT = "{% if add_generation_prompt %}{{ '\\n\\nassistant:\\n' }}{% endif %}"


class _TemplateFile(msgspec.Struct):
    chat_template: str


def choose_templates(
    tokenizers_own: Callable[[], dict[str, str]], given: str | os.PathLike[str] | None
) -> dict[str, str]:
    """Return the "default" template and perhaps a "tool_use" template, or an empty dict if there is none.

    `given` is a template, a file, or the name of one of the tokenizer's templates. `tokenizers_own` is called only if
    it is needed, since it may ask the Hub.
    """
    if given is not None and not isinstance(given, str | os.PathLike):
        raise TypeError(f"chat_template must be a Jinja template or the path of one, not {type(given).__name__}.")
    if isinstance(given, str) and ("{{" in given or "{%" in given):
        return {"default": given}
    is_file = os.fspath(given or "").endswith((".jinja", ".json"))
    own = {} if is_file else tokenizers_own()
    if not given:
        if own and "default" not in own:
            raise ValueError(f"The tokenizer has the chat templates {sorted(own)}. Name one with --chat-template.")
        return {name: own[name] for name in ("default", "tool_use") if name in own}
    if (name := os.fspath(given)) in own:
        return {"default": own[name]}
    if not os.path.exists(path := os.path.expanduser(name)):
        raise FileNotFoundError(f"The chat template {name[:200]!r} is no Jinja template, and no file has that name.")
    source = Path(path).read_text("utf-8-sig")
    if not name.endswith(".json"):
        return {"default": source}
    try:
        return {"default": msgspec.json.decode(source, type=_TemplateFile).chat_template}
    except msgspec.DecodeError as error:
        raise ValueError(f"{name} must be a JSON object with a template under 'chat_template': {error}.") from None


def standalone(plain: str, variables: dict[str, Any]) -> str:
    """Return the plain template in a form to save with a model: it sets its tokens, and has a generation prompt."""
    names = [name for name in ("bos_token", "eos_token") if name in plain]
    tokens = [f"{{% set {name} = {json.dumps(variables[name], ensure_ascii=False)} %}}" for name in names]
    return "".join(tokens) + plain + _PLAIN_PROMPT


@lru_cache(maxsize=8)
def variables_of(source: str) -> set[str]:
    """Return the names that a template reads."""
    names = _environment().parse(_with_marks(source)).find_all(require("jinja2.nodes", "text").Name)
    return {node.name for node in names if node.ctx == "load"}


def render(source: str, variables: dict[str, Any], mark: str = "") -> str:
    """Run a template. `mark` is put where it says `generation` and `endgeneration`."""
    try:
        return str(compiled(source).render(variables, _mark=mark))
    except Exception as error:
        raise RecordError(f"the chat template refuses it ({type(error).__name__}: {error})") from None


def _with_marks(source: str) -> str:
    """Replace a template's `generation` blocks, which Jinja does not know, by a filter that puts marks around them."""
    source = re.sub(r"(\{%[-+]?\s*)generation(\s*[-+]?%\})", r"\1filter marked(_mark)\2", source)
    return re.sub(r"(\{%[-+]?\s*)endgeneration(\s*[-+]?%\})", r"\1endfilter\2", source)


@lru_cache(maxsize=8)
def compiled(source: str) -> Any:
    try:
        template = _environment().from_string(_with_marks(source))
    except require("jinja2", "text").TemplateSyntaxError as error:
        raise ValueError(f"The chat template is not valid Jinja, at line {error.lineno}: {error.message}") from None
    template.globals = dict(template.globals)  # Each rendering copies them, which is slow for Jinja's ChainMap.
    return template


@lru_cache(maxsize=1)
def _environment() -> Any:
    """Make the sandbox, with the settings and helpers that published templates are written for."""
    jinja2 = require("jinja2", "text")
    verdicts: dict[tuple[type, str], bool] = {}

    class Sandbox(require("jinja2.sandbox", "text").ImmutableSandboxedEnvironment):  # type: ignore[misc]
        """Allows just what its base does, but looks attributes up faster, which is most of a template's work."""

        def getattr(self, obj: Any, attribute: str) -> Any:
            if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
                return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
            if type(obj) is jinja2.runtime.LoopContext and attribute in _LOOP_COUNTERS:
                return getattr(obj, attribute)
            return super().getattr(obj, attribute)

        def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
            if (key := (type(obj), attr)) not in verdicts:
                verdicts[key] = super().is_safe_attribute(obj, attr, value)
            return verdicts[key]

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    environment.globals.update(raise_exception=refuse, strftime_now=lambda pattern: _TODAY.strftime(pattern))
    environment.filters.update(tojson=to_json, marked=lambda text, mark: f"{mark}{text}{mark}")
    return environment
