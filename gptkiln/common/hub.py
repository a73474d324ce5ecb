"""Downloads models, tokenizers and datasets from the Hugging Face hub, and turns any failure into a short message."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub  # quick to import, since it loads its submodules on first use

from config import UserError
from gptkiln.common.messages import first_line


@contextlib.contextmanager
def hub_errors_as_user_errors(repo: str, kind: str = "model") -> Iterator[None]:
    """Turns any failure of the hub's client into a short message."""
    try:
        yield
    except huggingface_hub.errors.GatedRepoError:
        section = "datasets/" if kind == "dataset" else ""
        page = f"https://huggingface.co/{section}{repo}"
        raise UserError(
            f"{repo} is gated: the hub gives it only to accounts that have accepted its licence.\n"
            f"Accept it at {page}, then log in with `hf auth login` or set HF_TOKEN."
        ) from None
    except Exception as error:  # the hub's client raises its own errors, httpx's, OSError and ValueError
        raise UserError(
            f"cannot get {repo} from the Hugging Face hub ({first_line(error)}).\n"
            "Check the name and the network, or give the path of a copy on this machine."
        ) from None


def dataset_files(repo: str) -> tuple[str | None, dict[str, int]]:
    """Returns a dataset's current revision, and the size of each of its files."""
    with hub_errors_as_user_errors(repo, "dataset"):
        api = huggingface_hub.HfApi()
        # The list of files in `dataset_info` is truncated for a large dataset, so the tree is listed instead.
        revision = api.dataset_info(repo, timeout=10).sha
        tree = api.list_repo_tree(repo, recursive=True, revision=revision, repo_type="dataset")
        return revision, {entry.path: entry.size for entry in tree if hasattr(entry, "size")}  # folders have no size


def download(repo: str, name: str, revision: str | None = None, kind: str = "model") -> Path:
    """Returns the path of one file of a repository, in the hub's cache."""
    with hub_errors_as_user_errors(repo, kind):
        return Path(huggingface_hub.hf_hub_download(repo, name, revision=revision, repo_type=kind))


def download_model(repo: str, patterns: list[str], revision: str | None = None) -> Path:
    """Returns the cached folder that holds those of a model's files that match the patterns."""
    from huggingface_hub.utils import tqdm

    class DelayedBar(tqdm):
        """A progress bar that appears only after a second, and so not for files that are already in the cache."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"delay": 1, "leave": False})

    with hub_errors_as_user_errors(repo):
        folder = huggingface_hub.snapshot_download(
            repo, allow_patterns=patterns, revision=revision, tqdm_class=DelayedBar
        )
        return Path(folder)
