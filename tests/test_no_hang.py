"""The other tests turn XLA's optimisations off. This one compiles as users do."""

import os
import subprocess
import sys
from pathlib import Path


def test_each_main_job_finishes_with_the_right_answer():
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    environment["JAX_PLATFORMS"] = "cpu"
    script = Path(__file__).with_name("main_jobs.py")
    subprocess.run([sys.executable, script], env=environment, timeout=1200, check=True)
