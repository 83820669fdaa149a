"""`cuda-kernels new`: a working project, to be edited into another."""

from pathlib import Path

from .generating import generator
from .projects import Settings

STARTER = Path(__file__).with_name("starter")


def create(folder: Path) -> str:
    """Write the project, and return the name of its package and op, which is the folder's."""
    name = Settings(folder.resolve().name.replace("-", "_").lower()).name
    if not generator("contracts").is_free(name):
        raise ValueError(f"{name!r} cannot be the name of an op")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} exists and is not empty; choose another name")
    folder.mkdir(parents=True, exist_ok=True)
    for file in STARTER.glob("*.in"):
        text = file.read_text("utf-8").replace("NAME", name)
        (folder / file.stem.replace("NAME", name)).write_text(text, "utf-8")
    return name
