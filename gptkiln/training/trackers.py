"""Where logged metrics go: always to a CSV file and TensorBoard, and by flag to Weights & Biases or MLflow."""

import csv
import html
import importlib.util
import io
import itertools
import queue
import re
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from config import Settings, TrainingConfig, UserError
from gptkiln.common.messages import first_line, import_extra, say
from gptkiln.common.storage import replacing, sync

Row = dict[str, Any]  # metrics by name, with "step"
COLUMNS = ["step", "loss", "norm", "lr", "tok_per_sec", "val_loss"]
PATIENCE = 15  # seconds that a run's end waits for a service to catch up


def numbers(row: Row) -> Row:
    """Returns the row with each tensor or NumPy value as a Python number, which is all that a log can hold."""
    return {name: value.item() if hasattr(value, "item") else value for name, value in row.items()}


def parse_log(path: Path) -> tuple[list[Row], int]:
    """Returns the rows of a training_log.csv, even if a spreadsheet saved it, and the number of unreadable lines.

    An unfinished last line, from a crash or from a run that is still going, is ignored.
    """
    text = path.read_text("utf-8-sig", "replace").replace("\0", "") if path.exists() else ""
    delimiter = max(",;\t", key=text.partition("\n")[0].count)

    def number(cell: str) -> float:  # where cells end at a semicolon, a comma is the decimal point
        return int(cell) if cell.isdigit() else float(cell if delimiter == "," else cell.replace(",", "."))

    rows: list[Row | None] = []
    for cells in csv.DictReader(io.StringIO(text), delimiter=delimiter):
        try:
            row = {name: number(cell) for name, cell in cells.items() if cell != ""}
            rows.append(row | {"step": int(row["step"])})
        except (ValueError, AttributeError, KeyError, OverflowError):  # no number, or too many or too few cells
            rows.append(None)
    if rows and rows[-1] is None and not text.endswith("\n"):
        rows.pop()
    return [row for row in rows if row], rows.count(None)


def read_log(path: Path, from_step: int = 1) -> list[Row]:
    """Returns the log's rows. With `from_step=0` they include the first evaluation, which has no training loss."""
    return [row for row in parse_log(path)[0] if row["step"] >= from_step]


class Csv:
    def __init__(self, path: Path, history: list[Row]) -> None:
        self.path = path
        unread = parse_log(path)[1]
        if unread:
            kept = shutil.copy(path, path.with_name(f"{path.stem}_{time.strftime('%Y-%m-%d_%H-%M-%S')}.csv"))
            say(f"warning: {unread} line(s) of {path} are not rows of numbers, so the file as it was is kept as {kept}")
        self.rewrite(history)

    def rewrite(self, rows: list[Row]) -> None:
        self.columns = list(dict.fromkeys(itertools.chain(COLUMNS, *rows)))
        with replacing(self.path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, self.columns, lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)

    def log(self, row: Row) -> None:
        if row.keys() - self.columns or not self.path.exists():  # a new metric gets a new column
            self.rewrite([*read_log(self.path, from_step=0), row])
        else:
            with self.path.open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, self.columns, lineterminator="\n").writerow(row)

    def flush(self) -> None:
        sync(self.path)


class SampleFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def text(self, step: int, text: str) -> None:
        self.folder.mkdir(exist_ok=True)
        (self.folder / f"{step:06d}.txt").write_text(text, encoding="utf-8")


class TensorBoard:
    """Writes each event as it comes. torch's SummaryWriter does so on a thread, which hangs if the folder goes."""

    def __init__(self, folder: Path, first_step: int) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        # Readers take the files in the order of their names.
        folder.mkdir(exist_ok=True)
        earlier = re.findall(r"tfevents\.(\d+)", " ".join(path.name for path in folder.iterdir()))
        second = max([int(time.time()), *(int(second) + 1 for second in earlier)])
        self.path = folder / f"events.out.tfevents.{second}.gptkiln"
        self.file = self.path.open("wb")
        self.event = event_pb2.Event
        self.records = RecordWriter(self.file)
        self.write(0, file_version="brain.Event:2")
        self.write(first_step, session_log={"status": "START"})  # readers drop what earlier files have from here on

    def write(self, step: int, **content: Any) -> None:
        self.records.write(self.event(wall_time=time.time(), step=step, **content).SerializeToString())
        self.file.flush()

    def log(self, row: Row) -> None:
        values = [{"tag": "train_loss" if k == "loss" else k, "simple_value": x} for k, x in row.items() if k != "step"]
        self.write(row["step"], summary={"value": values})

    def text(self, step: int, text: str) -> None:
        # The page renders Markdown, and shows an indented block as it is.
        indented = "".join(f"    {line}\n" for line in text.splitlines()).encode()
        tensor = {"dtype": "DT_STRING", "string_val": [indented], "tensor_shape": {"dim": [{"size": 1}]}}
        value = {"tag": "sample/text_summary", "metadata": {"plugin_data": {"plugin_name": "text"}}, "tensor": tensor}
        self.write(step, summary={"value": [value]})

    def flush(self) -> None:
        sync(self.path)

    def close(self) -> None:
        self.file.close()


class Guarded:
    """Passes calls on to a tracker, so that its failure gives one warning and cannot keep a run from saving.

    A tracker may have `log(row)`, `text(step, text)`, `close()`, and `flush()`, which comes before each save.
    """

    def __init__(self, warning: str, tracker: Any) -> None:
        self.warning = warning
        self.tracker = tracker
        self.warned = False

    def warn(self, why: str) -> None:
        if not self.warned:
            say(f"warning: {self.warning} ({why})")
        self.warned = True

    def send(self, method: str, *arguments: Any) -> None:
        try:
            getattr(self.tracker, method, lambda *_: None)(*arguments)
        except Exception as error:  # a service's client raises its own kinds
            self.warn(first_line(error))


class Wandb:
    def __init__(self, cfg: TrainingConfig, run_id: str, settings: Settings) -> None:
        self.wandb = wandb = import_extra("wandb")
        self.run = wandb.init(
            project=cfg.wandb_project, name=cfg.wandb_run_name, id=run_id, resume="allow", config=settings,
            dir=cfg.out_dir, settings=wandb.Settings(console="off", quiet=True),
        )  # fmt: skip
        self.first_step = self.run.step
        self.sample: dict[str, Any] = {}  # which goes with the next row

    def log(self, row: Row) -> None:
        if row["step"] >= self.first_step:  # W&B already has the earlier steps, and would warn about them
            self.run.log({k: v for k, v in row.items() if k != "step"} | self.sample, step=row["step"], commit=True)
        self.sample = {}

    def text(self, step: int, text: str) -> None:
        self.sample = {"sample": self.wandb.Html(f"<pre>{html.escape(text)}</pre>", inject=False)}

    def close(self) -> None:
        self.run.finish()


class Mlflow:
    def __init__(self, cfg: TrainingConfig, run_id: str, settings: Settings) -> None:
        self.entities = import_extra("mlflow.entities")
        self.client = client = import_extra("mlflow").MlflowClient(cfg.mlflow_tracking_uri)
        found = client.get_experiment_by_name(cfg.mlflow_experiment)
        experiment = found.experiment_id if found else client.create_experiment(cfg.mlflow_experiment)
        runs = client.search_runs([experiment], f"tags.gptkiln_run = '{run_id}'")
        run = runs[0] if runs else client.create_run(experiment, tags={"gptkiln_run": run_id})
        self.id = run.info.run_id
        if not run.data.params:  # MLflow refuses to change a parameter
            client.log_batch(self.id, params=[self.entities.Param(name, str(x)) for name, x in settings.items()])
        client.update_run(self.id, "RUNNING")
        # MLflow would keep both values of a step that is logged twice.
        self.logged_steps = {metric.step for metric in client.get_metric_history(self.id, "tokens")}
        self.unsent: list[Any] = []
        self.last_sent = time.monotonic()
        monitors = import_extra("mlflow.system_metrics.system_metrics_monitor")
        self.monitor = monitors.SystemMetricsMonitor(
            self.id, resume_logging=bool(runs), tracking_uri=cfg.mlflow_tracking_uri
        )
        self.monitor.start()

    def log(self, row: Row) -> None:
        if row["step"] not in self.logged_steps:
            now = int(time.time() * 1000)
            self.unsent += [self.entities.Metric(k, x, now, row["step"]) for k, x in row.items() if k != "step"]
        if time.monotonic() - self.last_sent > 10:  # a request costs about as much for many rows as for one
            self.flush()

    def flush(self) -> None:
        metrics = self.unsent
        self.unsent = []
        self.last_sent = time.monotonic()
        if metrics:
            self.client.log_batch(self.id, metrics)

    def text(self, step: int, text: str) -> None:
        self.client.log_text(self.id, text, f"generated/{step}.txt")

    def close(self) -> None:
        self.monitor.finish()
        self.flush()
        self.client.set_terminated(self.id)


class InBackground(Guarded):
    """Runs a service's tracker on a thread, so that training neither waits for the service nor fails with it."""

    def __init__(self, name: str, connect: Callable[[], Any], history: list[Row]) -> None:
        super().__init__(f"{name} is missing metrics, which training_log.csv has", None)
        self.calls: queue.Queue[tuple[Any, ...]] = queue.Queue(maxsize=10_000)
        self.thread = threading.Thread(target=self.serve, args=(connect, history), daemon=True)
        self.thread.start()

    def serve(self, connect: Callable[[], Any], history: list[Row]) -> None:
        try:
            self.tracker = connect()
        except Exception as error:
            return self.warn(first_line(error))
        # The history first: the tracker takes the rows that a crash or an outage kept from it.
        for call in itertools.chain((("log", row) for row in history), iter(self.calls.get, ("close",)), [("close",)]):
            super().send(*call)

    def send(self, method: str, *arguments: Any) -> None:
        try:
            self.calls.put_nowait((method, *arguments))
        except queue.Full:
            self.warn("it is too slow")
        if method == "close":
            self.thread.join(PATIENCE)
            if self.thread.is_alive():
                self.warn("it does not answer")


def check_installed(cfg: TrainingConfig) -> None:
    """Checks before training that each tracker that was asked for is installed and logged in."""
    wandb: Any = import_extra("wandb") if cfg.wandb_log else None
    if wandb and wandb.setup().settings.mode in ("online", "shared"):
        try:
            wandb.login(verify=False)  # on the main thread, where it can ask for a key; the server may be down
        except wandb.errors.Error as error:
            raise UserError(
                f"--wandb_log needs a login ({first_line(error)}).\n"
                "Run `wandb login`, or set WANDB_API_KEY, or set WANDB_MODE=offline."
            ) from None
    for module in ("mlflow", "sqlalchemy", "alembic", "psutil") if cfg.mlflow_tracking_uri else ():
        import_extra(module, "mlflow-skinny sqlalchemy alembic psutil nvidia-ml-py")
    if cfg.mlflow_tracking_uri and cfg.device.startswith("cuda") and not importlib.util.find_spec("pynvml"):
        say("MLflow will have no GPU metrics; for them, pip install nvidia-ml-py")


def open_trackers(cfg: TrainingConfig, settings: Settings, run_id: str, step: int, history: list[Row]) -> list[Guarded]:
    """Opens the trackers of a run that has finished `step` steps, whose log so far is `history`."""
    folder = Path(cfg.out_dir)
    history = list(history)  # a copy, since the services read it on their own threads
    board = TensorBoard(folder / "logs", step + 1)
    if step == 0:
        for row in history:  # the evaluation before the first update
            board.log(row)
    local = {"training_log.csv": Csv(folder / "training_log.csv", history), "logs": board}
    local["samples"] = SampleFiles(folder / "samples")
    lost = "cannot be written, and training goes on without"
    trackers = [Guarded(f"{folder / name} {lost}", tracker) for name, tracker in local.items()]
    if cfg.wandb_log:
        trackers.append(InBackground("W&B", lambda: Wandb(cfg, run_id, settings), history))
    if cfg.mlflow_tracking_uri:
        trackers.append(InBackground("MLflow", lambda: Mlflow(cfg, run_id, settings), history))
    return trackers
