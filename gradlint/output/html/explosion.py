"""The card at the top of the page of a run that exploded: when, where first, and how far."""

from __future__ import annotations

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from gradlint.output.html.links import EXPLOSION, Links
from gradlint.output.html.markup import Content, prose, tag
from gradlint.output.html.size_chart import Chart, size_text, steps_of
from gradlint.output.text import counted
from gradlint.results.growth import CURE, Explosion

_HEIGHT = 280
_STEPS_BEFORE, _STEPS_AFTER = 15, 2
"""The least that the chart shows on each side of the growth."""


def explosion_card(explosion: Explosion, links: Links) -> Element:
    facts = ([tag("dt", "", key), tag("dd", "", text)] for key, text in _facts(explosion, links))
    return tag(
        "div",
        "card explosion error",
        tag("h3", "", f"The gradients began to explode {explosion.first.began.when()}"),
        tag("div", "columns", tag("div", "text", tag("dl", "", facts)), _figure(explosion, links)),
        id=EXPLOSION,
    )


def _facts(explosion: Explosion, links: Links) -> Iterator[tuple[str, Content]]:
    first, highest = explosion.first, explosion.highest
    rise = f", from about {size_text(first.usual)} to {size_text(first.began.size)}"
    if others := sum(each.began.step == first.began.step for each in explosion.growths[1:]):
        rise += f"; {counted(others, 'other layer')} rose in the same step, no more steeply"
    yield "first layer", [links.to_layer(first.layer), rise]
    peak = f"{size_text(highest.peak.size)} at step {highest.peak.step:,}, in "
    yield "peak", [peak, links.to_layer(highest.layer)]
    if bad := explosion.first_bad:
        yield "then", f"{size_text(bad.size)} {bad.when()}"
    elif all(each.subsided_at for each in explosion.growths):
        yield "then", "they fell back"
    yield "extent", f"{len(explosion.growths):,} of {counted(len(links.sizes), 'layer')}"
    yield "help", prose(CURE)


def _figure(explosion: Explosion, links: Links) -> Element:
    """The steps around the growth, which a chart of the whole run would squeeze into one line."""
    layers = list(dict.fromkeys([explosion.first.layer, explosion.highest.layer]))
    histories = [links.sizes[layer] for layer in layers]
    began, run = explosion.first.began.step, steps_of(links.sizes.values())
    ended = max(explosion.highest.peak.step, (explosion.first_bad or explosion.first.peak).step)
    first = max(run[0], began - max(_STEPS_BEFORE, (ended - began) // 2))
    last = min(run[-1], ended + max(_STEPS_AFTER, (ended - began) // 10))
    chart = Chart(histories, range(first, last + 1))
    key = "Blue is the first layer, and purple that of the peak. " if layers[1:] else ""
    red = " Red is NaN or Inf." if explosion.first_bad else ""
    caption = f"{key}The dashed line is step {began:,}.{red}"
    drawing = chart.tall(histories, _HEIGHT, marked_step=began)
    return tag("figure", "", drawing, chart.axis(), tag("figcaption", "", tag("p", "", caption)))
