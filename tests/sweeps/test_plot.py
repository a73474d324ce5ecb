import shutil
from pathlib import Path

from support import refused, rows, run

import plot


def test_the_curves_are_the_logs_numbers(trained):
    lines = plot.draw({"a": rows(trained)}, "tokens").axes[0].lines
    assert list(lines[0].get_ydata()) == [row["val_loss"] for row in rows(trained) if "val_loss" in row]
    assert lines[1].get_xydata().tolist() == [[row["tokens"], row["loss"]] for row in rows(trained)]


def test_a_live_run_with_an_odd_name_is_drawn_as_png_and_svg(trained):
    live = shutil.copytree(trained, Path(r"_a $\bad$ <b>"))
    with (live / "training_log.csv").open("a") as log:
        log.write("121,nan,,,")
    run("plot", live)
    assert (live / "plot.png").read_bytes().startswith(b"\x89PNG")
    run("plot", live, trained, "--x", "time", "--out", "both.svg")
    assert "<svg" in Path("both.svg").read_text() and "<b>" not in Path("both.svg").read_text()


def test_mistakes_are_messages(trained):
    assert "nowhere has no training_log.csv" in refused("plot", "nowhere")
    assert ".png or .svg" in refused("plot", trained, "--out", "notes.txt")
