"""Read a model's config and safetensors files, by hub name or from a path."""

import json
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, deserialize, safe_open
from tqdm import tqdm

DTYPES = {
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
}


class ModelError(Exception):
    """A model is missing, damaged or of a kind that the example cannot run."""


class NotFound(ModelError):
    """Neither a path nor the hub has the model."""


def progress(count: int, title: str) -> Iterable[int]:
    """Count up, with a bar once that has taken a second."""
    return tqdm(range(count), title, leave=False, delay=1, disable=None)


def download(model: str, prefix: str) -> Path:
    from huggingface_hub import snapshot_download

    wanted = [f"{prefix}*.{suffix}" for suffix in ("json", "safetensors", "jinja")]
    try:
        return Path(snapshot_download(model, allow_patterns=wanted))
    except Exception as error:  # which type depends on the client's version
        cause = type(error).__name__
        raise NotFound(f"{model} is no folder, and the hub did not give it ({cause})") from None


def embedded_config(file: Path, part: str) -> dict[str, Any]:
    """Read the config that Lightricks' single files carry in their header."""
    try:
        with safe_open(file, "numpy") as opened:
            return dict(json.loads(opened.metadata()["config"])[part])
    except (OSError, SafetensorError) as error:
        raise ModelError(f"{file} is damaged: {error}") from None
    except (KeyError, TypeError, ValueError):
        raise ModelError(f"{file} carries no config; pass the model's folder") from None


class Checkpoint:
    """`part` names the model within a pipeline, and `rename` maps each key of the files to ours."""

    def __init__(self, model: str, part: str = "", rename: Callable[[str], str] = str) -> None:
        path = Path(model) if Path(model).exists() else download(model, part and f"{part}/")
        if path.is_file():
            self.folder, self.files, self.config = path.parent, [path], embedded_config(path, part)
        else:
            self.folder = path / part if (path / part).is_dir() else path
            self.files = sorted(self.folder.glob("*.safetensors"))
            self.config = self.json("config.json")
        self.rename = rename

    @cached_property
    def stored(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for file in self.files:
            try:
                tensors = deserialize(file.read_bytes())  # type: ignore[no-untyped-call]
            except (OSError, SafetensorError) as error:
                raise ModelError(f"{file} is damaged: {error}") from None
            found |= {self.rename(key): each for key, each in tensors}
        return found

    def json(self, name: str, optional: bool = False) -> dict[str, Any]:
        file = self.folder / name
        try:
            content = {} if optional and not file.exists() else json.loads(file.read_bytes())
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read {file}: {error}") from None
        if not isinstance(content, dict):
            raise ModelError(f"{file} must hold a JSON object")
        return content

    def size(self, key: str, default: int | None = None) -> int:
        value = default if self.config.get(key) is None else self.config[key]
        if type(value) is not int or value < 1:
            raise ModelError(f"the config's {key} is {value!r}; it must be a positive integer")
        return value

    def require(self, key: str, *accepted: object) -> None:
        """Refuse a config whose `key` has another value. None stands for its absence."""
        if (value := self.config.get(key)) not in accepted:
            choices = " or ".join("absent" if each is None else repr(each) for each in accepted)
            raise ModelError(f"the config's {key} is {value!r}; it must be {choices}")

    def has(self, name: str) -> bool:
        return name in self.stored

    def tensor(self, name: str, *shape: int) -> np.ndarray:
        if not self.has(name):
            raise ModelError(f"no safetensors file in {self.folder} holds {name}")
        found = self.stored[name]
        if found["dtype"] not in DTYPES or tuple(found["shape"]) != shape:
            raise ModelError(
                f"{name} is {found['dtype']} of shape {tuple(found['shape'])}; "
                f"by the config it must be floats of shape {shape}"
            )
        return np.frombuffer(found["data"], DTYPES[found["dtype"]]).reshape(shape)

    def layers(self, names: Iterable[str], rows: Iterable[int], k: int) -> tuple[Any, Any]:
        """Stack the weights and any biases of linear layers, so that one GEMM serves all."""
        parts = list(zip(names, rows, strict=True))
        weight = np.concatenate([self.tensor(f"{name}.weight", n, k) for name, n in parts])
        if not any(self.has(f"{name}.bias") for name, _ in parts):
            return weight, None
        return weight, np.concatenate([self.tensor(f"{name}.bias", n) for name, n in parts])

    def tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        try:
            return Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        except Exception as error:  # tokenizers has no narrower type
            raise ModelError(f"cannot read {self.folder / 'tokenizer.json'}: {error}") from None
