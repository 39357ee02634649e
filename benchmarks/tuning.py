"""Tunes a chat model whole, with LoRA and with QLoRA on the speeches of a play, and compares validation losses."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

from draw import Picture

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
METHODS = {"All weights": "", "LoRA": "--lora 16", "QLoRA": "--lora 16 --quantize nf4"}
COLOURS = dict(zip(METHODS, ["#1f77b4", "#ff7f0e", "#2ca02c"], strict=True))
TRAINING, VALIDATION, LONGEST_SPEECH = 320, 48, 200
Curve = dict[int, float]


def write_chats(play: Path, folder: Path) -> None:
    """The user says a speech, and the assistant the next one. Validation has the end of the text."""
    speeches = [speech.partition(":\n")[2] for speech in play.read_text().split("\n\n")]
    pairs = zip(speeches[::2], speeches[1::2], strict=False)
    short = [pair for pair in pairs if all(0 < len(speech) <= LONGEST_SPEECH for speech in pair)]
    lines = [json.dumps({"question": question, "answer": answer}) + "\n" for question, answer in short]
    (folder / "train.jsonl").write_text("".join(lines[:TRAINING]))
    (folder / "valid.jsonl").write_text("".join(lines[-VALIDATION:]))


def tune(fsdp: Path, options: str, folder: Path) -> tuple[Curve, int]:
    """Returns the validation loss by step, and a rank's peak bytes."""
    words = f"--model {MODEL} --data train.jsonl --val-data valid.jsonl --eval-every 4 --out run --overwrite {options}"
    subprocess.run(["mpirun", "-np", "2", fsdp.absolute(), "train", *words.split()], cwd=folder, check=True)
    steps = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
    curve = {0: steps[0]["initial_val_loss"]} | {each["step"]: each["val_loss"] for each in steps if "val_loss" in each}
    return curve, steps[-1]["peak_bytes"]


def draw(curves: dict[str, Curve]) -> Picture:
    left, top, width, height = 44, 36, 560, 180
    losses = [loss for curve in curves.values() for loss in curve.values()]
    low, high = int(10 * min(losses)), int(10 * max(losses)) + 1  # These are in tenths.
    steps = list(next(iter(curves.values())))

    def place(step: int, loss: float) -> tuple[float, float]:
        return left + width * step / steps[-1], round(top + height * (high - 10 * loss) / (high - low), 1)

    picture = Picture(left + width + 20, top + height + 52)
    picture.text(left, 18, f"Validation loss by step: {MODEL.partition('/')[2]} on two CPU ranks, with default options")
    for tenths in range(low, high + 1, 1 + (high - low) // 7):
        x, y = place(0, tenths / 10)
        picture.box(x, y, width, 1, "#dddddd")
        picture.text(x - 28, y + 4, f"{tenths / 10:.1f}")
    for step in steps:
        picture.text(place(step, 0)[0] - 5, top + height + 16, str(step))
    for name, curve in curves.items():
        picture.line([place(*point) for point in curve.items()], COLOURS[name])
    picture.legend(left, picture.height - 22, COLOURS)
    return picture


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fsdp", type=Path, help="the fsdp executable")
    parser.add_argument("play", type=Path, help="Tiny Shakespeare")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the losses in")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_chats(arguments.play, Path(folder))
        results = {name: tune(arguments.fsdp, options, Path(folder)) for name, options in METHODS.items()}
    for name, (curve, peak_bytes) in results.items():
        print(f"| {name} | {curve[0]:.3f} | {curve[max(curve)]:.3f} | {peak_bytes >> 20:,} MiB |")
    if arguments.chart:
        draw({name: curve for name, (curve, _) in results.items()}).save(arguments.chart)


if __name__ == "__main__":
    main()
