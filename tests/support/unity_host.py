"""Unity's own communicator on a stub engine, built from the test data folder."""

import os
import re
import subprocess
from pathlib import Path

PACKAGES = ("4.0.0", "2.0.1")


def build_unity_host(test_data):
    """Does nothing once built."""
    folder = Path(os.environ.get("POLICY_BROKER_UNITY_HOST", "~/.cache/unity-host")).expanduser()
    subprocess.run(["bash", test_data / "unity-host" / "build", folder], check=True)
    return folder


def start_unity(host, package, port, workdir, *options):
    command = ["mono", host / package / "Host.exe", "--mlagents-port", port, *options]
    environment = os.environ | {"no_proxy": "localhost"}
    return subprocess.Popen(list(map(str, command)), cwd=workdir, env=environment, stdout=subprocess.PIPE, text=True)


def unity_result(process, timeout=150):
    """Waits, and returns the fields of the result line, with `exit` and the whole `output`."""
    try:
        output, _ = process.communicate(timeout=timeout)
    finally:
        process.kill()
    line = next(line for line in reversed(output.splitlines()) if line.startswith("connected="))
    return dict(re.findall(r"(\w+)=(\S+)", line)) | {"exit": process.returncode, "output": output}
