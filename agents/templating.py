"""The templates that all text for a model comes from."""

from typing import Any

import jinja2
import jinja2.meta
from jinja2.sandbox import SandboxedEnvironment

TASK_VARIABLES = ("problem", "audit", "device", "settings", "limits", "atol", "rtol")

# Sandboxed, because a template can arrive in someone else's config. Prompts are not HTML: no escaping.
_ENVIRONMENT = SandboxedEnvironment(
    loader=jinja2.PackageLoader("kernelsweep.agents"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)


def render(template: str, /, **variables: Any) -> str:
    return _ENVIRONMENT.get_template(template).render(variables).strip()


def render_text(text: str, /, **variables: Any) -> str:
    return _ENVIRONMENT.from_string(text).render(variables).strip()


def check_task_template(text: str) -> None:
    try:
        tree = _ENVIRONMENT.parse(text)
        used = jinja2.meta.find_undeclared_variables(tree)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"prompt_template, line {error.lineno}: {error.message}") from None
    if unknown := sorted(used - set(TASK_VARIABLES)):
        raise ValueError(f"prompt_template uses {unknown[0]}; it can use {', '.join(TASK_VARIABLES)}")
    if "problem" not in used and "task.md" not in jinja2.meta.find_referenced_templates(tree):
        raise ValueError(
            "prompt_template is a template's text, and must show the problem: "
            'use {{ problem.source }} or {% include "task.md" %}'
        )
