"""Read a model's config and safetensors files, by hub name or from a path."""

import json
import math
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open
from tqdm import tqdm

DTYPES = {
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
}
INTEGERS = {"I32": np.int32}
STEMS = ("model", "diffusion_pytorch_model")  # of the files that transformers and diffusers save


class ModelError(Exception):
    """A model is missing, damaged or of a kind that the example cannot run."""


class NotFound(ModelError):
    """Neither a path nor the hub has the model."""


def progress(count: int, title: str) -> Iterable[int]:
    """Count up, with a bar once that has taken a second."""
    return tqdm(range(count), title, leave=False, delay=1, disable=None)


def download(model: str, wanted: list[str]) -> Path:
    from huggingface_hub import snapshot_download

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


class Stored(NamedTuple):
    file: Path
    start: int  # in bytes
    dtype: str
    shape: tuple[int, ...]


def contents(file: Path) -> dict[str, Stored]:
    """safetensors checks the file, but would give NumPy only copies, and no 8-bit floats."""
    try:
        with safe_open(file, "numpy") as checked, file.open("rb") as raw:
            names, header = checked.keys(), raw.read(int.from_bytes(raw.read(8), "little"))
    except FileNotFoundError:
        raise ModelError(f"{file} is missing") from None
    except (OSError, SafetensorError) as error:
        raise ModelError(f"{file} is damaged: {error}") from None
    entries, start = json.loads(header), 8 + len(header)
    return {
        name: Stored(file, start + each["data_offsets"][0], each["dtype"], tuple(each["shape"]))
        for name, each in ((name, entries[name]) for name in names)
    }


class Configured:
    """Reads the keys of a `config`, and refuses a bad one by name."""

    title = "the config"

    def __init__(self, config: dict[str, Any], title: str = title) -> None:
        self.config, self.title = config, title

    def _refusal(self, key: str, wanted: str) -> ModelError:
        return ModelError(f"{self.title}'s {key} is {self.config.get(key)!r}; it must be {wanted}")

    def size(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = default if self.config.get(key) is None else self.config[key]
        if type(value) is not int or value < least:
            raise self._refusal(key, "a positive integer" if least else "a whole number")
        return value

    def number(self, key: str) -> float:
        value: Any = self.config.get(key)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self._refusal(key, "a positive number")
        return float(value)

    def flag(self, key: str) -> bool:
        return bool(self.require(key, None, False, True))

    def require(self, key: str, *accepted: object) -> Any:
        """Refuse a config whose `key` has another value. None stands for its absence."""
        if (value := self.config.get(key)) not in accepted:
            raise self._refusal(
                key, " or ".join("absent" if e is None else repr(e) for e in accepted)
            )
        return value

    def section(self, key: str) -> dict[str, Any]:
        if not isinstance(value := self.config.get(key) or {}, dict):
            raise self._refusal(key, "an object")
        return value


class Checkpoint(Configured):
    """`part` names the model within a pipeline, and `rename` maps each key of the files to ours."""

    def __init__(self, model: str, part: str = "", rename: Callable[[str], str] = str) -> None:
        self.model, self.rename, self.prefix = model, rename, part and f"{part}/"
        self.on_hub = not Path(model).exists()
        wanted = [f"{self.prefix}*.{suffix}" for suffix in ("json", "jinja")]
        self.path = path = download(model, wanted) if self.on_hub else Path(model)
        if path.is_file():
            self.folder, self.config = path.parent, embedded_config(path, part)
        else:
            self.folder = path / part if (path / part).is_dir() else path
            self.config = self.json("config.json")

    def _fetch(self, names: list[str]) -> list[Path]:
        if self.on_hub:
            download(self.model, [self.prefix + name for name in names])
        return [self.folder / name for name in names]

    @cached_property
    def files(self) -> list[Path]:
        """The one file of the usual name, or those that the index names, or else all."""
        if self.path.is_file():
            return [self.path]
        for stem in STEMS:
            if (whole := self._fetch([f"{stem}.safetensors"]))[0].exists():
                return whole
            if index := self.json(f"{stem}.safetensors.index.json", optional=True):
                names = Configured(index, "the index").section("weight_map").values()
                return self._fetch(sorted({*map(str, names)}))
        self._fetch(["*.safetensors"])
        return sorted(self.folder.glob("*.safetensors"))

    @cached_property
    def stored(self) -> dict[str, Stored]:
        return {self.rename(key): e for file in self.files for key, e in contents(file).items()}

    def json(self, name: str, optional: bool = False, kind: type = dict) -> Any:
        file = self.folder / name
        try:
            content = kind() if optional and not file.exists() else json.loads(file.read_bytes())
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read {file}: {error}") from None
        if not isinstance(content, kind):
            raise ModelError(f"{file} must hold a JSON {'object' if kind is dict else 'array'}")
        return content

    def has(self, name: str) -> bool:
        return name in self.stored

    def tensor(self, name: str, *shape: int, kinds: dict[str, Any] = DTYPES) -> np.ndarray:
        """Map it, read-only. Its pages leave this process when the array is dropped."""
        if not self.has(name):
            raise ModelError(f"no safetensors file in {self.folder} holds {name}")
        found = self.stored[name]
        if found.dtype not in kinds or found.shape != shape:
            raise ModelError(
                f"{name} is {found.dtype} of shape {found.shape}; "
                f"by the config it must be {' or '.join(kinds)} of shape {shape}"
            )
        return np.asarray(np.memmap(found.file, kinds[found.dtype], "r", found.start, shape))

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
            tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        except Exception as error:  # tokenizers has no narrower type
            raise ModelError(f"cannot read {self.folder / 'tokenizer.json'}: {error}") from None
        tokenizer.no_truncation(), tokenizer.no_padding()  # what its last user left in the file
        return tokenizer
