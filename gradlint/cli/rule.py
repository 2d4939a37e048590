"""`gradlint rule`."""

from __future__ import annotations

import click

from gradlint.catalog import Rule, all_rules, selector_problem, selects
from gradlint.cli import Failure
from gradlint.static.fixes import FIXES


@click.command()
@click.argument("code", required=False)
@click.option("--all", "as_page", is_flag=True, help="Explain every rule, as one Markdown page.")
def rule(code: str | None, as_page: bool) -> None:
    """List the rules, or explain the one with this CODE or name."""
    if as_page:
        click.echo(_page())
        return
    selector = code or "ALL"
    if selector.upper().startswith("GL"):
        selector = selector.upper()
    if problem := selector_problem(selector):
        raise Failure(problem)
    rules = [each for each in all_rules().values() if selects(selector, each)]
    if selector in (rules[0].code, rules[0].name):
        click.echo(f"# {_explanation(rules[0])}")
        return
    name_width = max(len(each.name) for each in rules)
    for each in rules:
        click.echo(f"{each.code}  {each.name:<{name_width}}  {each.severity:<7}  {each.summary}")


def _explanation(rule: Rule) -> str:
    default = "off unless selected" if rule.opt_in else "on by default"
    fix = " Has a fix." if rule.code in FIXES else ""
    facts = f"Severity: {rule.severity}; {default}.{fix}"
    return f"{rule.name} ({rule.code})\n\n{facts}\n\n{rule.doc.strip()}"


def _page() -> str:
    rules = all_rules().values()
    rows = [
        f"| [{each.code}](#{each.name}-{each.code.lower()}) | {each.severity} | {each.summary} |"
        for each in rules
    ]
    return "\n\n".join(
        [
            "# Rules",
            "<!-- Generated from the rules' own files by `make docs`. -->",
            "`check` reports GL0xx to GL4xx, and `trace` reports GL5xx and GL6xx.",
            "\n".join(["| Code | Severity | Finds |", "|---|---|---|", *rows]),
            *(f"## {_explanation(each)}" for each in rules),
        ]
    )
