"""Test hosts: network namespaces on a bridge of their own, each with a private folder and no route to anywhere else."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from servers import AWS_ENVIRONMENT

#: Whatever happens to the tests, no process outlives this many seconds.
_LONGEST = "1500"
_PRIVATELY = 'mount -t tmpfs private "$TMPDIR" && cd "$TMPDIR" && exec "$@"'


def ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


def obstacle():
    """Why there can be no test hosts here, if so."""
    if not shutil.which("ip"):
        return "there is no ip command to make network namespaces with"
    try:
        ip("netns", "add", name := f"tw-{uuid.uuid4().hex[:8]}")
        ip("netns", "del", name)
    except subprocess.CalledProcessError as error:
        return f"network namespaces cannot be made: {error.stderr.strip()}"
    return None


class Host:
    """It runs one program, which sees an empty folder of its own at `folder`."""

    def __init__(self, switch, number, folder):
        self._switch, self._port, self.folder = switch, f"port{number}", folder
        self.name, self.address, self.process = f"{switch}-{number}", f"10.213.0.{number}", None
        self.is_busy = False

    def __enter__(self):
        ip("netns", "add", self.name)
        ip("-n", self._switch, "link", "add", self._port, "type", "veth", "peer", "eth0", "netns", self.name)
        ip("-n", self._switch, "link", "set", self._port, "master", "bridge0", "up")
        ip("-n", self.name, "addr", "add", f"{self.address}/24", "dev", "eth0")
        for device in ("eth0", "lo"):
            ip("-n", self.name, "link", "set", device, "up")
        return self

    def __exit__(self, *_):
        self.kill()
        ip("netns", "del", self.name)

    def start(self, *arguments, **environment):
        """Python, with these arguments. Without any, it answers `call`."""
        arguments = arguments or ("-c", "from tilewise.runtime.sidecar import serve; serve()")
        here = Path(__file__).parent
        own = {"TMPDIR": self.folder, "HOME": self.folder, "PYTHONPATH": f"{here}:{here.parent}"}
        own |= {"DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL": "8s", "DASK_LOGGING__DISTRIBUTED": "error"}
        inherited = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        command = [
            "ip",
            "netns",
            "exec",
            self.name,
            "timeout",
            "-s",
            "KILL",
            _LONGEST,
            "sh",
            "-c",
            _PRIVATELY,
            "sh",
        ]
        self.process = subprocess.Popen(
            [*command, sys.executable, *arguments],
            env=inherited | AWS_ENVIRONMENT | own | environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def kill(self):
        for pid in ip("netns", "pids", self.name).split():
            with suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        if self.process:
            with suppress(BrokenPipeError), self.process:
                self.process.kill()
            self.process = None

    def send(self, fn, *args):
        self.is_busy = True
        pickle.dump((fn, args), self.process.stdin)
        self.process.stdin.flush()

    def receive(self):
        error, result = pickle.load(self.process.stdout)
        self.is_busy = False
        if error is not None:
            raise error
        return result

    def call(self, fn, *args):
        self.send(fn, *args)
        return self.receive()

    @contextmanager
    def cut_off(self):
        """Its packets are lost meanwhile, in both directions."""
        ip("-n", self._switch, "link", "set", self._port, "nomaster")
        try:
            yield
        finally:
            ip("-n", self._switch, "link", "set", self._port, "master", "bridge0")


@contextmanager
def hosts(count):
    switch = f"tw-{uuid.uuid4().hex[:8]}"
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="private"))
        ip("netns", "add", switch)
        stack.callback(ip, "netns", "del", switch)
        ip("-n", switch, "link", "add", "bridge0", "up", "type", "bridge")
        yield [stack.enter_context(Host(switch, number, folder)) for number in range(1, count + 1)]
