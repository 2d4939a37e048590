"""`gradlint rule`."""

from __future__ import annotations

import click

from gradlint.catalog import all_rules, selector_problem, selects
from gradlint.cli import Failure


@click.command()
@click.argument("code", required=False)
def rule(code: str | None) -> None:
    """List the rules, or explain the one with this CODE or name."""
    selector = code or "ALL"
    if selector.upper().startswith("GL"):
        selector = selector.upper()
    if problem := selector_problem(selector):
        raise Failure(problem)
    rules = [each for each in all_rules().values() if selects(selector, each)]
    if selector in (rules[0].code, rules[0].name):
        (one,) = rules
        default = "off unless selected" if one.opt_in else "on by default"
        click.echo(f"# {one.name} ({one.code})\n\nSeverity: {one.severity}; {default}.\n")
        click.echo(one.doc.strip())
        return
    name_width = max(len(each.name) for each in rules)
    for each in rules:
        click.echo(f"{each.code}  {each.name:<{name_width}}  {each.severity:<7}  {each.summary}")
