"""The templates that all text for a model comes from."""

from collections.abc import Mapping
from typing import Any

import jinja2
import jinja2.meta
from jinja2 import nodes
from jinja2.sandbox import SandboxedEnvironment

# Sandboxed, because a template can arrive in someone else's config. Prompts are not HTML: no escaping.
_ENVIRONMENT = SandboxedEnvironment(
    loader=jinja2.PackageLoader("kernelsweep.agents"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_RAW_HINT = "put text with {{, {% or {# of its own between {% raw %} and {% endraw %}"


def render(template: str, /, **variables: Any) -> str:
    return _ENVIRONMENT.get_template(template).render(variables).strip()


def render_text(text: str, /, **variables: Any) -> str:
    return _ENVIRONMENT.from_string(text).render(variables).strip()


def check_template(label: str, text: str, samples: Mapping[str, Any]) -> set[str]:
    """Returns the variables that it uses and the templates that it includes. Raises ValueError.

    Names are checked in every branch, and then it is rendered with the samples, which finds the rest.
    """
    try:
        tree = _ENVIRONMENT.parse(text)
        used = jinja2.meta.find_undeclared_variables(tree)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"{label}, line {error.lineno}: {error.message}; {_RAW_HINT}") from None
    if unknown := sorted(used - samples.keys()):
        raise ValueError(f"{label} uses {unknown[0]}; it can use {', '.join(samples)}. Or {_RAW_HINT}")
    for node in _unguarded_lookups(tree):
        if isinstance(node.node, nodes.Name) and node.node.name in used:
            found = _ENVIRONMENT.getattr(samples[node.node.name], node.attr)
            if isinstance(found, jinja2.Undefined):
                raise ValueError(f"{label}, line {node.lineno}: {node.node.name} has no {node.attr}")
    try:
        render_text(text, **samples)
    except jinja2.TemplateNotFound as error:
        raise ValueError(f"{label} includes {error.name}, which is not a packaged template") from None
    except Exception as error:  # a user's template can raise anything
        raise ValueError(f"{label} cannot be rendered: {error}") from None
    return used | set(filter(None, jinja2.meta.find_referenced_templates(tree)))


def _unguarded_lookups(tree: nodes.Template) -> list[nodes.Getattr]:
    """`a.b is defined` and `a.b | default(c)` say that the author expects it to be missing at times."""
    guards = [n for n in tree.find_all((nodes.Test, nodes.Filter)) if n.name in ("defined", "default")]
    guarded = [guard.node for guard in guards]
    return [node for node in tree.find_all(nodes.Getattr) if node not in guarded]
