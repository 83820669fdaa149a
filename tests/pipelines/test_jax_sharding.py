"""Sharded arrays stay sharded, on 8 CPU devices. Each test has a process of its own for those."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = [pytest.mark.one_major, pytest.mark.skipif(not find_spec("jax"), reason="needs JAX")]


def run(*arguments):
    flags = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"}
    program = Path(__file__).parents[1] / "support/sharded.py"
    command = [sys.executable, "-P", program, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | flags, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


@pytest.mark.parametrize("mode", ["auto", "explicit", "manual"])
def test_a_training_step_gathers_nothing(mode):
    assert run(mode) == "same\n"


def test_executables_from_the_cache_run_in_a_new_process(tmp_path):
    assert run("cached", tmp_path, 0) == "0 hits\nsame\n"
    assert run("cached", tmp_path, 1) == "4 hits\nsame\n"
