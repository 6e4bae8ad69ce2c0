"""Runs an image that buildah holds, as its own user and on a read-only root, and plays against it on loopback."""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from policy_broker_client.status import fetch_status

READY = re.compile(r"event=ready address=\S*:(\d+) metrics=\S*:(\d+)")
# buildah itself writes in /run, which the image's user cannot.
REMOUNT = 'mount --bind -o ro "$0" "$0" && mount -t tmpfs -o mode=755 none "$0/run" && exec "$@"'


def buildah(*arguments: str) -> str:
    return subprocess.run(["buildah", *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


class Container:
    def __init__(self, image: str) -> None:
        self.config = json.loads(buildah("inspect", "--type", "image", image))["Docker"]["config"]
        self._name = buildah("from", "--ulimit", "nofile=8192:8192", "--pull-never", image)
        self._root = buildah("mount", self._name)
        buildah("run", self._name, "--", "true")  # creates the mount points that buildah needs

    def command(self, *arguments: str) -> list[str]:
        """`buildah run` has no read-only option, so the root is remounted in a namespace of the command's own."""
        return ["unshare", "--mount", "sh", "-c", REMOUNT, self._root, "buildah", "run", self._name, "--", *arguments]

    def run(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        command = self.command(*arguments)
        return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=300)

    def is_healthy(self, metrics_port: str) -> bool:
        _, *check = self.config["Healthcheck"]["Test"]
        return self.run("env", f"POLICY_BROKER_METRICS_PORT={metrics_port}", *check).returncode == 0


def expect(claim: str, holds: bool, evidence: object = "") -> None:
    if not holds:
        sys.exit(f"FAILED: {claim}\n{evidence}")
    print(f"ok: {claim}", flush=True)


def check(container: Container, log: Path) -> None:
    entrypoint = container.config["Entrypoint"]
    serve = [*entrypoint, *container.config["Cmd"], "--port", "0", "--metrics-port", "0"]
    user = container.run("id", "-u").stdout.strip()
    expect(f"the user is {user}, not root", user.isdecimal() and user != "0")
    written = container.run("touch", "/tmp/file").stdout
    expect("the root is read-only, /tmp included", "Read-only file system" in written, written)

    with log.open("w") as output:
        broker = subprocess.Popen(container.command(*serve, "--host", "127.0.0.1"), stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 300
        while not (ready := READY.search(log.read_text())) and broker.poll() is None and time.monotonic() < deadline:
            time.sleep(0.2)
        expect("the broker starts", ready is not None, log.read_text())
        assert ready
        port, metrics_port = ready.groups()
        expect("the health check passes", container.is_healthy(metrics_port))
        models = [model["behavior"] for model in fetch_status("127.0.0.1", int(metrics_port))["models"]]
        expect(f"it loaded {', '.join(models)}", bool(models), log.read_text())
        played = container.run(*entrypoint, "play", "--to", f"127.0.0.1:{port}", "--steps", "500", "--rate", "0")
        print(played.stdout)
        expect("a player plays 500 steps", played.returncode == 0)
        expect("no idle action and no warning", not re.search("level=(warn|error)", log.read_text()), log.read_text())
        # Sent to any of buildah's processes, the signal would reach the broker as SIGKILL.
        (innermost,) = [each for each in psutil.Process(broker.pid).children(recursive=True) if not each.children()]
        innermost.terminate()
        expect("SIGTERM drains it", broker.wait(60) == 0 and "event=stopped" in log.read_text(), log.read_text())
    finally:
        broker.terminate()
    expect("the health check then fails", not container.is_healthy(metrics_port))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        check(Container(sys.argv[1]), Path(scratch, "broker.log"))
