"""The HTML that both pages share. It is in a .py file because a Flower bundle holds no others."""

from typing import Any

from jinja2 import StrictUndefined, Template

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{{ title }}</title>
<style>
:root { color-scheme: only light; --grey: #5b6577; --line: #e4e7ec; }
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff; margin: 0; }
main { max-width: 1080px; margin: 0 auto; padding: 28px 20px 60px; }
h1, h2, h3, p, summary, .tiles span { overflow-wrap: anywhere; }
h1 { font-size: 28px; line-height: 1.2; margin: 2px 0 10px; }
h2 { font-size: 19px; margin: 36px 0 8px; padding-top: 20px; border-top: 1px solid var(--line); }
h3 { font-size: 15px; margin: 24px 0 4px; }
p { margin: 6px 0; }
.quiet { color: var(--grey); font-size: 13.5px; }
.alert { background: #fdf3e1; border-left: 3px solid #b7791f; padding: 6px 12px; }
img { display: block; width: 100%; min-width: 640px; }
.wide { overflow-x: auto; margin: 10px 0; }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums; }
th, td { padding: 5px 10px; text-align: left; vertical-align: top; }
thead th { color: var(--grey); font-size: 12.5px; font-weight: 500; vertical-align: bottom; }
tbody th { font-weight: 500; }
.plain tbody tr { border-top: 1px solid var(--line); }
.plain td { overflow-wrap: break-word; }
.figures td, .figures thead th + th { text-align: right; }
.heat { border-collapse: separate; border-spacing: 3px; width: 100%; }
.heat thead th { text-align: center; overflow-wrap: break-word; padding: 4px; }
.heat tbody th { vertical-align: middle; white-space: nowrap; }
.heat td { text-align: center; vertical-align: middle; min-width: 58px; line-height: 1.2;
  height: 34px; padding: 4px 6px; border-radius: 4px; background: #f2f4f7;
  print-color-adjust: exact; }
.heat td:first-of-type { font-weight: 700; }
.heat small { display: block; font-size: 11px; font-weight: 400; opacity: .8; }
.heat .marked { box-shadow: inset 0 0 0 1.5px #1c2430; }
.rank { display: inline-block; min-width: 1.6em; color: var(--grey); }
.tiles { display: flex; flex-wrap: wrap; gap: 10px; margin: 16px 0; }
.tiles div { flex: 1 1 130px; background: #f5f7fa; border-radius: 6px; padding: 10px 14px; }
.tiles b { display: block; font-size: 22px; }
details { margin: 10px 0; }
summary { cursor: pointer; font-weight: 600; }
</style>
{% macro picture(url, text) %}
<div class="wide"><img alt="{{ text }}" src="{{ url }}"></div>
{% endmacro %}
{% macro table(head, rows, kind="") %}
<div class="wide"><table class="plain {{ kind }}">
<thead><tr>{% for name in head %}<th scope="col">{{ name }}</th>{% endfor %}</tr></thead>
<tbody>{% for row in rows %}
<tr><th scope="row">{{ row[0] }}</th>{% for cell in row[1:] %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}</tbody></table></div>
{% endmacro %}
"""


def render(body: str, **values: Any) -> str:
    """Fill a page's template, which may call `picture` and `table`. Every value is escaped."""
    page = f"{_HEAD}<main>{body}</main>\n</html>"
    template = Template(page, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    return template.render(**values)
