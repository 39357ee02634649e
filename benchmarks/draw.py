"""Draws one step of a trace as an SVG file: draw.py TRACE STEP PICTURE."""

import argparse
import json
from html import escape
from pathlib import Path

COLOURS = {
    "products": "#1f77b4",
    "kernels": "#9ecae1",
    "optimizer": "#2ca02c",
    "data": "#9467bd",
    "communication": "#ff7f0e",
    "transfer": "#8c564b",
    "disk": "#e377c2",
}


class Picture:
    def __init__(self, width: int, height: int) -> None:
        self.width, self.height = width, height
        self.shapes: list[str] = []
        self.box(0, 0, width, height, "white")

    def box(self, x: float, y: float, width: float, height: float, colour: str) -> None:
        self.shapes.append(f'<path d="M{x:.1f} {y:g}h{width:.1f}v{height:g}h-{width:.1f}z" fill="{colour}"/>')

    def line(self, points: list[tuple[float, float]], colour: str) -> None:
        path = "L".join(f"{x:.1f} {y:.1f}" for x, y in points)
        self.shapes.append(f'<path d="M{path}" fill="none" stroke="{colour}" stroke-width="2"/>')

    def text(self, x: float, y: float, words: str) -> None:
        self.shapes.append(f'<text x="{x:.1f}" y="{y:g}">{escape(words)}</text>')

    def legend(self, x: float, y: float, colours: dict[str, str]) -> None:
        for name, colour in colours.items():
            self.box(x, y, 12, 12, colour)
            self.text(x + 16, y + 10, name)
            x += 40 + 7 * len(name)

    def save(self, path: Path) -> None:
        size = f'width="{self.width}" height="{self.height}"'
        start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
        path.write_text("\n".join([start, *self.shapes, "</svg>\n"]))


def draw_step(trace: Path, step: int) -> Picture:
    events = json.loads(trace.read_text())["traceEvents"]
    names = {event["tid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    steps = {event["name"]: event for event in events if event["name"].startswith("step ")}
    if (whole := steps.get(f"step {step}")) is None:
        raise SystemExit(f"{trace} has no step {step}. It has {', '.join(steps)}")
    left, width = 110, 840
    scale = width / whole["dur"]
    spans = [each for each in events if each.get("cat") in COLOURS and 0 <= each["ts"] - whole["ts"] < whole["dur"]]
    rows = sorted({(span["pid"], span["tid"]) for span in spans})

    picture = Picture(left + width + 10, 60 + 24 * len(rows))
    picture.text(left, 16, f"Step {step}: {whole['dur'] / 1000:.0f} ms")
    for row, (rank, stream) in enumerate(rows):
        picture.text(4, 40 + 24 * row, f"{names[rank]} {names[stream]}")
    for span in spans:
        start = scale * (span["ts"] - whole["ts"])
        length = min(scale * span["dur"], width - start)
        if length >= 0.1:
            top = 26 + 24 * rows.index((span["pid"], span["tid"]))
            picture.box(left + start, top, length, 20, COLOURS[span["cat"]])
    seen = {span["cat"] for span in spans}
    picture.legend(left, picture.height - 22, {name: colour for name, colour in COLOURS.items() if name in seen})
    return picture


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("step", type=int)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    draw_step(arguments.trace, arguments.step).save(arguments.picture)
