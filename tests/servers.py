"""Real servers for tests and benchmarks: on loopback, with telemetry and cloud-metadata look-ups off."""

import os
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from werkzeug.serving import WSGIRequestHandler, make_server
from werkzeug.wrappers import Response

AWS_ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
}


@contextmanager
def dask_cluster(workers=2, threads=1):
    from distributed import Client, LocalCluster

    with (
        LocalCluster(
            n_workers=workers,
            threads_per_worker=threads,
            processes=True,
            host="127.0.0.1",
            protocol="tcp://",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            env=AWS_ENVIRONMENT,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@contextmanager
def worker_in_this_process(client):
    """As with `processes=False`, which would look up an outside address."""
    from distributed import Worker

    async def start():
        address = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
        return await Worker(client.scheduler.address, nthreads=1, **address)

    worker = client.sync(start)
    try:
        yield worker
    finally:
        client.sync(worker.close)


@contextmanager
def ray_cluster():
    # Ray asks for cloud metadata unless it finds this file at home. Its sockets need a short path.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        quiet = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0", "HOME": home}
        with mock.patch.dict(os.environ, quiet | AWS_ENVIRONMENT):
            import ray

            ray.init(
                address="local",
                num_cpus=2,
                num_gpus=0,
                resources={"TPU": 0},
                include_dashboard=False,
                _node_ip_address="127.0.0.1",
                object_store_memory=10**9,
                _temp_dir=home,
            )
            try:
                yield ray
            finally:
                ray.shutdown()


class _Quiet(WSGIRequestHandler):
    def log(self, *args):
        pass


class Server:
    """A WSGI application behind a network that can be made slow or faulty.

    Attributes:
        requests: The method and path of each request so far.
        fault: Takes a method and a path. It returns None to pass the request on, or a WSGI application.
        delay: Seconds added to each request.
        busiest: The most requests that were under way at once.
    """

    def __init__(self, app):
        self._app, self._under_way, self._released = app, [], threading.Event()
        self._server = make_server("127.0.0.1", 0, self._serve, threaded=True, request_handler=_Quiet)
        self.url = f"http://127.0.0.1:{self._server.port}"
        self.reset()

    def reset(self):
        self._released.set()
        self._released = threading.Event()
        self.requests, self.signatures, self.fault, self.delay, self.busiest = [], set(), None, 0, 0

    def silence(self, environ, start_response):
        """A fault: no answer until `reset`."""
        self._released.wait()
        return Response(status=400)(environ, start_response)

    def _serve(self, environ, start_response):
        request = environ["REQUEST_METHOD"], environ["PATH_INFO"]
        self.requests.append(request)
        self.signatures.add(environ.get("HTTP_AUTHORIZATION", "").partition("/")[0].rpartition("=")[2])
        self._under_way.append(request)
        self.busiest = max(self.busiest, len(self._under_way))
        time.sleep(self.delay)
        self._under_way.remove(request)
        return ((self.fault and self.fault(*request)) or self._app)(environ, start_response)

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.reset()
        self._server.shutdown()
        self._server.server_close()


def s3_error(status, code, more=""):
    body = f'<?xml version="1.0"?><Error><Code>{code}</Code><Message>It failed.</Message>{more}</Error>'
    return Response(body, status, mimetype="application/xml")


@contextmanager
def s3_server():
    """moto's S3, with a bucket called "bucket". `options` are the `storage_options` that reach it."""
    with mock.patch.dict(os.environ, AWS_ENVIRONMENT):
        from moto.server import create_backend_app

        app = create_backend_app("s3")
        with Server(app) as server:
            assert app.test_client().put(f"{server.url}/bucket").status_code == 200
            server.options = {"endpoint": server.url, "region": "us-east-1"}
            yield server
