"""The "trackers" that receive a run's metrics: always a CSV file and TensorBoard, and optionally W&B or MLflow."""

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

LogRow = dict[str, Any]  # one row of the training log: metrics by name, including "step"
# The CSV's first columns. "norm" is the gradient's norm.
COLUMNS = ["step", "loss", "norm", "lr", "tok_per_sec", "val_loss"]
CLOSE_TIMEOUT_SECONDS = 15  # the seconds that a finished run waits for W&B or MLflow to receive the remaining metrics


def numbers(row: LogRow) -> LogRow:
    """Returns the row with each tensor or NumPy value as a Python number, which is all that a log can hold."""
    return {name: value.item() if hasattr(value, "item") else value for name, value in row.items()}


def parse_log(path: Path) -> tuple[list[LogRow], int]:
    """Returns the rows of a training_log.csv, even if a spreadsheet saved it, and the number of unreadable lines.

    An unfinished last line, from a crash or from a run that is still going, is ignored.
    """
    text = path.read_text("utf-8-sig", "replace").replace("\0", "") if path.exists() else ""
    delimiter = max(",;\t", key=text.partition("\n")[0].count)

    # In a file with semicolons or tabs between its cells, a comma is the decimal point.
    def parse_number(cell: str) -> float:
        return int(cell) if cell.isdigit() else float(cell if delimiter == "," else cell.replace(",", "."))

    rows: list[LogRow | None] = []
    for cells in csv.DictReader(io.StringIO(text), delimiter=delimiter):
        try:
            row = {name: parse_number(cell) for name, cell in cells.items() if cell != ""}
            rows.append(row | {"step": int(row["step"])})
        except (ValueError, AttributeError, KeyError, OverflowError):  # a bad number or a wrong cell count
            rows.append(None)
    if rows and rows[-1] is None and not text.endswith("\n"):
        rows.pop()
    return [row for row in rows if row], rows.count(None)


def read_log(path: Path, from_step: int = 1) -> list[LogRow]:
    """Returns the log's rows from `from_step` on. Step 0 is the initial evaluation, which has no training loss."""
    return [row for row in parse_log(path)[0] if row["step"] >= from_step]


class Csv:
    """Writes training_log.csv. It starts by rewriting the file with `history`, the rows up to the current step."""

    def __init__(self, path: Path, history: list[LogRow]) -> None:
        self.path = path
        unreadable_lines = parse_log(path)[1]
        if unreadable_lines:
            backup = shutil.copy(path, path.with_name(f"{path.stem}_{time.strftime('%Y-%m-%d_%H-%M-%S')}.csv"))
            say(
                f"warning: {unreadable_lines} line(s) of {path} are not rows of numbers, "
                f"so the file as it was is kept as {backup}"
            )
        self.rewrite(history)

    def rewrite(self, rows: list[LogRow]) -> None:
        self.columns = list(dict.fromkeys(itertools.chain(COLUMNS, *rows)))
        with replacing(self.path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, self.columns, lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)

    def log(self, row: LogRow) -> None:
        if row.keys() - self.columns or not self.path.exists():  # a new metric gets a new column
            self.rewrite([*read_log(self.path, from_step=0), row])
        else:
            with self.path.open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, self.columns, lineterminator="\n").writerow(row)

    def flush(self) -> None:
        sync(self.path)


class SampleFiles:
    """Writes each generated text sample to a file that is named after its step."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def text(self, step: int, text: str) -> None:
        self.folder.mkdir(exist_ok=True)
        (self.folder / f"{step:06d}.txt").write_text(text, encoding="utf-8")


class TensorBoard:
    """Writes TensorBoard events directly. torch's SummaryWriter uses a thread, which hangs if the folder is deleted."""

    def __init__(self, folder: Path, first_step: int) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        # TensorBoard reads the files in the order of their names, so this file's timestamp must be the latest.
        folder.mkdir(exist_ok=True)
        earlier_timestamps = re.findall(r"tfevents\.(\d+)", " ".join(path.name for path in folder.iterdir()))
        timestamp = max([int(time.time()), *(int(timestamp) + 1 for timestamp in earlier_timestamps)])
        self.path = folder / f"events.out.tfevents.{timestamp}.gptkiln"
        self.file = self.path.open("wb")
        self.event = event_pb2.Event
        self.records = RecordWriter(self.file)
        self.write(0, file_version="brain.Event:2")
        # This event makes TensorBoard discard what earlier files logged from `first_step` on, which a resumed run
        # repeats.
        self.write(first_step, session_log={"status": "START"})

    def write(self, step: int, **content: Any) -> None:
        self.records.write(self.event(wall_time=time.time(), step=step, **content).SerializeToString())
        self.file.flush()

    def log(self, row: LogRow) -> None:
        values = [{"tag": "train_loss" if k == "loss" else k, "simple_value": x} for k, x in row.items() if k != "step"]
        self.write(row["step"], summary={"value": values})

    def text(self, step: int, text: str) -> None:
        # TensorBoard renders text as Markdown, which shows an indented block verbatim.
        indented = "".join(f"    {line}\n" for line in text.splitlines()).encode()
        tensor = {"dtype": "DT_STRING", "string_val": [indented], "tensor_shape": {"dim": [{"size": 1}]}}
        value = {"tag": "sample/text_summary", "metadata": {"plugin_data": {"plugin_name": "text"}}, "tensor": tensor}
        self.write(step, summary={"value": [value]})

    def flush(self) -> None:
        sync(self.path)

    def close(self) -> None:
        self.file.close()


class Guarded:
    """Wraps a tracker and catches its exceptions, so that a failure gives one warning and cannot stop the run.

    A tracker may have any of the methods `log(row)`, `text(step, text)`, `close()` and `flush()`. `flush` is called
    before each checkpoint is saved.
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
        except Exception as error:  # each service's client library has its own exception types
            self.warn(first_line(error))


class Wandb:
    """Logs to Weights & Biases. A resumed run continues the W&B run that has the same `run_id`."""

    def __init__(self, cfg: TrainingConfig, run_id: str, settings: Settings) -> None:
        self.wandb = wandb = import_extra("wandb")
        self.run = wandb.init(
            project=cfg.wandb_project, name=cfg.wandb_run_name, id=run_id, resume="allow", config=settings,
            dir=cfg.out_dir, settings=wandb.Settings(console="off", quiet=True),
        )  # fmt: skip
        self.first_step = self.run.step
        self.sample: dict[str, Any] = {}  # the latest generated text, which is sent with the next row

    def log(self, row: LogRow) -> None:
        if row["step"] >= self.first_step:  # W&B already has the earlier steps, and would warn about them
            self.run.log({k: v for k, v in row.items() if k != "step"} | self.sample, step=row["step"], commit=True)
        self.sample = {}

    def text(self, step: int, text: str) -> None:
        self.sample = {"sample": self.wandb.Html(f"<pre>{html.escape(text)}</pre>", inject=False)}

    def close(self) -> None:
        self.run.finish()


class Mlflow:
    """Logs to MLflow, in batches. A resumed run continues the MLflow run that is tagged with the same `run_id`."""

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

    def log(self, row: LogRow) -> None:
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


class BackgroundTracker(Guarded):
    """Runs the tracker for W&B or MLflow on a thread, so that a slow or failing service does not affect training."""

    def __init__(self, name: str, connect: Callable[[], Any], history: list[LogRow]) -> None:
        super().__init__(f"{name} is missing metrics, which training_log.csv has", None)
        self.calls: queue.Queue[tuple[Any, ...]] = queue.Queue(maxsize=10_000)
        self.thread = threading.Thread(target=self.serve, args=(connect, history), daemon=True)
        self.thread.start()

    def serve(self, connect: Callable[[], Any], history: list[LogRow]) -> None:
        """The thread's body: connects to the service, and passes it the queued calls until "close" arrives."""
        try:
            self.tracker = connect()
        except Exception as error:
            return self.warn(first_line(error))
        # Send the earlier rows first, in case a crash or an outage lost some. The tracker skips the steps that it has.
        for call in itertools.chain((("log", row) for row in history), iter(self.calls.get, ("close",)), [("close",)]):
            super().send(*call)

    def send(self, method: str, *arguments: Any) -> None:
        try:
            self.calls.put_nowait((method, *arguments))
        except queue.Full:
            self.warn("it is too slow")
        if method == "close":
            self.thread.join(CLOSE_TIMEOUT_SECONDS)
            if self.thread.is_alive():
                self.warn("it does not answer")


def check_installed(cfg: TrainingConfig) -> None:
    """Checks before training that each tracker that was asked for is installed and logged in."""
    wandb: Any = import_extra("wandb") if cfg.wandb_log else None
    if wandb and wandb.setup().settings.mode in ("online", "shared"):
        try:
            # Log in on the main thread, where W&B can prompt for a key. Do not verify the key, since the server may be
            # down.
            wandb.login(verify=False)
        except wandb.errors.Error as error:
            raise UserError(
                f"--wandb_log needs a login ({first_line(error)}).\n"
                "Run `wandb login`, or set WANDB_API_KEY, or set WANDB_MODE=offline."
            ) from None
    for module in ("mlflow", "sqlalchemy", "alembic", "psutil") if cfg.mlflow_tracking_uri else ():
        import_extra(module, "mlflow-skinny sqlalchemy alembic psutil nvidia-ml-py")
    if cfg.mlflow_tracking_uri and cfg.device.startswith("cuda") and not importlib.util.find_spec("pynvml"):
        say("MLflow will have no GPU metrics; for them, pip install nvidia-ml-py")


def open_trackers(
    cfg: TrainingConfig, settings: Settings, run_id: str, step: int, history: list[LogRow]
) -> list[Guarded]:
    """Opens the trackers of a run that has finished `step` steps, whose log so far is `history`."""
    folder = Path(cfg.out_dir)
    history = list(history)  # a copy, since the services read it on their own threads
    tensorboard = TensorBoard(folder / "logs", step + 1)
    if step == 0:
        for row in history:  # the evaluation before the first update
            tensorboard.log(row)
    local_trackers = {"training_log.csv": Csv(folder / "training_log.csv", history), "logs": tensorboard}
    local_trackers["samples"] = SampleFiles(folder / "samples")
    warning = "cannot be written, and training goes on without"
    trackers = [Guarded(f"{folder / name} {warning}", tracker) for name, tracker in local_trackers.items()]
    if cfg.wandb_log:
        trackers.append(BackgroundTracker("W&B", lambda: Wandb(cfg, run_id, settings), history))
    if cfg.mlflow_tracking_uri:
        trackers.append(BackgroundTracker("MLflow", lambda: Mlflow(cfg, run_id, settings), history))
    return trackers
