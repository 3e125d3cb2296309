import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("device", ["sim", "hpu"])
def test_the_devices_own_tests_pass(device):
    command = (sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", Path(__file__).with_name(device))
    done = subprocess.run(command, env=os.environ | {"SIMULATED_DEVICE": device}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
