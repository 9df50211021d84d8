"""Tables of facts, as text for a terminal and as HTML for a notebook."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import jinja2

_HTML = """\
<div style="max-width: 60em">
<p><b>{{ table.title }}</b>{% for note in table.notes %}<br>{{ note }}{% endfor %}</p>
{% if table.shares %}
<div style="position: relative; display: flex; height: 1.8em; background: #8883; color: white; line-height: 1.8em">
{% for name, share in table.shares.items() %}
<div title="{{ name }}: {{ '%.1f' % (100 * share) }}%" style="width: {{ '%.2f' % (100 * share / span) }}%; \
overflow: hidden; white-space: nowrap; text-indent: 0.4em; \
background: {{ loop.cycle('#2a62b8', '#1a7f5a', '#9a5b00') }}">{{ name }}</div>
{% endfor %}
<div title="The limit" style="position: absolute; left: {{ '%.2f' % (100 / span) }}%; top: -0.3em; bottom: -0.3em; \
border-left: 2px solid {{ '#d22' if span > 1 else '#888' }}"></div>
</div>
{% endif %}
<table>
{% for heading, rows in table.sections.items() if rows %}
<tr><th colspan="2" style="text-align: left">{{ heading }}</th></tr>
{% for name, text in rows.items() %}
<tr><td style="text-align: left">{{ name }}</td><td style="text-align: left">{{ text }}</td></tr>
{% endfor %}
{% endfor %}
</table>
</div>"""


@dataclass(frozen=True)
class Table:
    """A titled report: notes, and then sections of named values.

    `shares` are fractions of a limit. They are drawn as one bar, which may run past it.
    """

    title: str
    sections: Mapping[str, Mapping[str, str]]
    notes: Sequence[str] = ()
    shares: Mapping[str, float] = field(default_factory=dict)

    def text(self) -> str:
        lines = [self.title, *self.notes]
        width = max(24, *(len(name) for rows in self.sections.values() for name in rows))
        for heading, rows in self.sections.items():
            if rows:
                lines += ["", heading]
                lines += [f"  {name:<{width}}  {text}" for name, text in rows.items()]
        return "\n".join(lines)

    def html(self) -> str:
        page = jinja2.Template(_HTML, autoescape=True, trim_blocks=True)
        body = page.render(table=self, span=max(sum(self.shares.values()), 1))
        # A notebook would typeset what stands between two dollar signs.
        return body.replace("$", "<span>$</span>")


def in_units(count: int) -> str:
    """A number of bytes, in GiB or MiB."""
    return f"{count / 2**30:.2f} GiB" if count >= 2**28 else f"{count / 2**20:.2f} MiB"
