"""`precompile`: compile the kernels of many calls side by side."""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from ..build import helper
from ..core.units import Binary, Unit
from ..runtime import call, devices
from .requests import Request, asking


class Precompiling:
    def __init__(self) -> None:
        self.started: list[Future[Binary]] = []

    def add(self, unit: Unit, device: devices.Device) -> None:
        self.started.append(helper.start(unit, device.card.arch))


@contextmanager
def precompiling(wait: bool) -> Iterator[None]:
    helper.load_compiler()
    dry = Precompiling()
    with asking((call.current_request() or Request())._replace(precompiled=dry)):
        yield
    started, dry.started = dry.started, []  # the plans' cache keeps `dry`
    for each in started if wait else ():
        each.result()
