"""Draw the results as an SVG: one small bar chart for each workload, each on its own scale from zero."""

from html import escape

from bench.report import ROWS, Results, amount, label

# An image cannot see the page's theme, so it brings its own background.
PAPER, INK, OURS, THEIRS = "#f6f8fa", "#1f2328", "#c8500a", "#8c959f"
MARGIN, PANEL_WIDTH, LINE, NAME_WIDTH, BAR_WIDTH = 16, 420, 18, 130, 180


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" {attributes}>{escape(words)}</text>'


def panel(results: Results, workload: str, x: int, y: int) -> list[str]:
    row = ROWS[workload]
    values = {server: results.median(server, workload) for server in results.servers()}
    longest = max(value or 0 for value in values.values())
    better = "more" if row.unit == "tokens/s" else "less"
    shapes = [text(x, y, row.title, 'font-weight="600"')]
    shapes.append(text(x, y + 14, f"{better} is better", 'font-size="10" opacity=".7"'))
    for number, (server, value) in enumerate(values.items()):
        base = y + 14 + LINE * (number + 1)
        width = max(1, round(BAR_WIDTH * value / longest)) if value else 0
        colour = OURS if server == "hearthd" else THEIRS
        shapes += [
            text(x, base, label(server)),
            f'<rect x="{x + NAME_WIDTH}" y="{base - 10}" width="{width}" height="12" fill="{colour}"/>',
            text(x + NAME_WIDTH + width + 6, base, amount(value, row.unit) if value else "not measured"),
        ]
    return shapes


def svg(results: Results) -> str:
    panel_height = LINE * len(results.servers()) + 46
    workloads = results.workloads()
    width, height = 2 * (PANEL_WIDTH + MARGIN), (len(workloads) + 1) // 2 * panel_height + MARGIN
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" role="img"'
        f' width="{width}" height="{height}" font-family="system-ui, sans-serif" font-size="12"'
        f' fill="{INK}">',
        f"<title>{escape(results.setting['subject'])}</title>",
        f'<rect width="{width}" height="{height}" rx="8" fill="{PAPER}"/>',
    ]
    for number, workload in enumerate(workloads):
        down, across = divmod(number, 2)
        lines += panel(results, workload, MARGIN + across * PANEL_WIDTH, MARGIN + 12 + down * panel_height)
    return "\n".join([*lines, "</svg>", ""])
