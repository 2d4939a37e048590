"""The visual report: one page that needs no script, and nothing from the network."""

from __future__ import annotations

from importlib.resources import files
from xml.etree.ElementTree import Element

from gradlint.output.html import comparison
from gradlint.output.html.findings import findings_section
from gradlint.output.html.functions import tested_section
from gradlint.output.html.gradients import gradients_section
from gradlint.output.html.graph import graph_section
from gradlint.output.html.links import Links
from gradlint.output.html.markup import serialised, tag
from gradlint.output.html.modules import modules_section
from gradlint.output.html.summary import headline, summary_section
from gradlint.results.graph import combined
from gradlint.results.report_data import ReportData
from gradlint.version import __version__

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_FRAME_STYLE = "width:100%;height:720px;border:1px solid #8884;border-radius:8px;resize:vertical"


def render(report: ReportData, color: bool = False) -> str:
    return _page(report, None)


def framed(report: ReportData) -> str:
    """The page inside a frame, which keeps a notebook's styles and its own apart."""
    # Without the base, a link to a section would load the notebook itself into the frame.
    page = _page(report, tag("base", href="about:srcdoc"))
    frame = tag("iframe", title="gradlint report", sandbox="", style=_FRAME_STYLE)
    frame.set("srcdoc", page)
    return serialised(frame)


def _page(report: ReportData, base: Element | None) -> str:
    tested = report.summary.get("tested", {})
    # The graphs of `gradlint test` are those of its own trials, and say nothing of a model.
    graph = combined(() if tested else report.graphs)
    links = Links(report.findings, graph, tested)
    sections = [tested_section(report.summary, links)] if tested else []
    if report.findings:
        sections.append(findings_section(links))
    if links.leaves:
        sections.append(modules_section(links))
    if links.steps:
        sections += [graph_section(graph, links), gradients_section(graph, links)]
    style = tag("style")
    style.text = files(__name__).joinpath("style.css").read_text("ascii")
    if "layers" in report.summary:
        title, top = comparison.headline(report), comparison.summary_section(report)
        sections += comparison.layers_sections(report.summary)
    else:
        title, top = headline(report), summary_section(report, links)
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        base,
        tag("title", "", f"gradlint: {title}"),
        style,
    ]
    menu = [tag("a", "", each.findtext("h2"), href=f"#{each.get('id')}") for each in sections]
    home = tag("a", "home", "gradlint ", tag("small", "", __version__), href="#summary")
    body = [
        tag("nav", "", home, menu),
        tag("main", "", top, sections),
    ]
    page = tag("html", "", tag("head", "", head), tag("body", "", body), lang="en")
    return f"<!DOCTYPE html>\n{serialised(page)}\n"
