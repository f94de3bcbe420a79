"""A hook of MkDocs. It turns the equations, written as GitHub shows them, into MathML."""

import re

from latex2mathml.converter import convert


def _block(match):
    # The converter takes \sim for a letter, and so leaves no room around it.
    math = convert(match[1], display="block").replace("<mi>&#x0007E;</mi>", "<mo>&#x223C;</mo>")
    return f'<div class="equation">{math}</div>'


def on_page_markdown(markdown, **_):
    markdown = re.sub(r"```math\n(.*?)\n```", _block, markdown, flags=re.DOTALL)
    # Without the span, Markdown would take a line that starts with a symbol for a block of HTML.
    return re.sub(r"\$`(.+?)`\$", lambda match: f"<span>{convert(match[1])}</span>", markdown)
