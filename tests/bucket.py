"""A fake of Cloud Storage's JSON API on loopback, for the real gcsfs and TensorStore.

It has no directories, renames, appends or locks. Each request is delayed, and some fail: half of
those after they have taken effect.
"""

import contextlib
import datetime
import itertools
import json
import random
import re
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

BUCKET_NAME = "lab"
OBJECT_URL_PATTERN = re.compile(r"(?:/upload|/download)?/storage/v1/b/([^/]+)(?:/o/?(.*))?")


class FakeBucketServer(ThreadingHTTPServer):
    daemon_threads, request_queue_size = True, 256

    def __init__(self, latency_seconds, failure_rate):
        super().__init__(("127.0.0.1", 0), FakeBucketHandler)
        self.latency_seconds, self.failure_rate = latency_seconds, failure_rate
        self.rng = random.Random(0)
        self.address = f"127.0.0.1:{self.server_port}"
        self.objects, self.uploads, self.generations = {}, {}, itertools.count(1)
        self.lock, self.failure_count, self.unsupported_requests = threading.Lock(), 0, []
        self.loses_replies = False  # of every conditional write that takes effect

    def handle_error(self, *_):
        """Ignores broken connections, since tests kill clients."""

    def make_environment(self, empty_directory):
        """Returns variables that point each client at this server and disable credential lookup."""
        metadata_variables = dict.fromkeys(("GCE_METADATA_ROOT", "GCE_METADATA_HOST"), self.address)
        urls = ("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL")
        return (metadata_variables | dict.fromkeys(urls, f"http://{self.address}")) | {
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "TENSORSTORE_GCS_HTTP_VERSION": "v1",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "GOOGLE_APPLICATION_CREDENTIALS": f"{empty_directory}/none.json",
            "CLOUDSDK_CONFIG": empty_directory,
            "NO_GCE_CHECK": "True",
            "FSSPEC_GCS_TOKEN": "anon",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def list_names(self):
        with self.lock:
            return sorted(self.objects)

    def download(self, prefix, directory):
        for name in self.list_names():
            if not name.startswith(f"{prefix}/") or name.endswith("/"):
                continue
            (path := directory / name.removeprefix(f"{prefix}/")).parent.mkdir(0o777, True, True)
            path.write_bytes(self.objects[name][1])
        return directory

    def _get_object_metadata(self, name):
        generation, content = self.objects[name]
        timestamp = datetime.datetime.fromtimestamp(1e9 + generation, datetime.UTC)
        times = dict.fromkeys(("updated", "timeCreated"), f"{timestamp:%Y-%m-%dT%H:%M:%S}.000Z")
        fields = {"name": name, "generation": str(generation), "size": str(len(content))}
        return (
            {"kind": "storage#object", "bucket": BUCKET_NAME, "metageneration": "1"}
            | fields
            | times
        )

    def _list_objects(self, query):
        prefix, items, prefixes = query.get("prefix", ""), [], set()
        for name in sorted(self.objects):
            is_in_range = (
                query.get("startOffset", "") <= name < query.get("endOffset", "\U0010ffff")
            )
            if is_in_range and name.startswith(prefix):
                first_component, separator, _ = name.removeprefix(prefix).partition("/")
                if separator and query.get("delimiter"):
                    prefixes.add(f"{prefix}{first_component}/")
                else:
                    items.append(self._get_object_metadata(name))
        return 200, {"kind": "storage#objects", "items": items, "prefixes": sorted(prefixes)}

    def _is_precondition_met(self, name, query):
        generation = str(self.objects.get(name, [0])[0])
        return query.get("ifGenerationMatch", generation) == generation

    def _put_object(self, name, content, query):
        if not self._is_precondition_met(name, query):
            return 412, None
        self.objects[name] = next(self.generations), content
        if self.loses_replies and "ifGenerationMatch" in query:
            self.failure_count += 1
            return 503, None
        return 200, self._get_object_metadata(name)

    def _handle_upload(self, query, headers, body):
        if "upload_id" in query:
            name, initial_query, received = self.uploads[query["upload_id"]]
            byte_range, total = headers["Content-Range"].removeprefix("bytes ").split("/")
            received[len(received) if byte_range == "*" else int(byte_range.split("-")[0]) :] = body
            if total == str(len(received)):
                return self._put_object(name, bytes(received), initial_query)
            return 308, b"", {"Range": f"bytes=0-{len(received) - 1}"}
        if query["uploadType"] == "resumable":
            key = str(next(self.generations))
            self.uploads[key] = query.get("name") or json.loads(body)["name"], query, bytearray()
            upload_url = (
                f"http://{self.address}/upload/storage/v1/b/{BUCKET_NAME}/o?upload_id={key}"
            )
            return 200, b"", {"Location": upload_url}
        if query["uploadType"] == "multipart":
            boundary = b"--" + headers.get_boundary().encode()
            _, metadata, content = (part.split(b"\n\n", 1)[-1] for part in body.split(boundary, 2))
            return self._put_object(
                json.loads(metadata)["name"], content[: content.rindex(boundary) - 1], query
            )
        return self._put_object(query["name"], body, query)

    def _read_object(self, name, query, headers):
        generation, content = self.objects[name]
        if query.get("ifGenerationNotMatch") == str(generation):
            return 304, b""
        if query.get("alt") != "media":
            return 200, self._get_object_metadata(name)
        metadata = {"x-goog-generation": generation, "x-goog-metageneration": 1}
        if not headers["Range"]:
            return 200, content, metadata
        first, last = headers["Range"].removeprefix("bytes=").split("-")
        byte_range = (
            slice(int(first), int(last) + 1 if last else None) if first else slice(-int(last), None)
        )
        if not (offsets := range(len(content))[byte_range]):
            return 416, None
        return (
            206,
            content[byte_range],
            metadata | {"Content-Range": f"bytes {offsets[0]}-{offsets[-1]}/{len(content)}"},
        )

    def handle_api_request(self, method, url, headers, body):
        query, match = dict(parse_qsl(url.query)), OBJECT_URL_PATTERN.fullmatch(url.path)
        if match and match[1] != BUCKET_NAME:
            return 404, None
        name = match and unquote(match[2] or "")
        if match and method in ("POST", "PUT") and url.path.startswith("/upload"):
            return self._handle_upload(query, headers, body)
        if not match or method not in ("GET", "DELETE"):
            self.unsupported_requests.append((method, url.path))
            return 400, None
        if not name:
            return (200, {"name": BUCKET_NAME}) if match[2] is None else self._list_objects(query)
        if not self._is_precondition_met(name, query):
            return 412, None
        if name not in self.objects:
            return 404, None
        if method == "DELETE":
            del self.objects[name]
            return 204, b""
        return self._read_object(name, query, headers)


class FakeBucketHandler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def do_GET(self):
        bucket, size = self.server, int(self.headers["Content-Length"] or 0)
        if len(body := self.rfile.read(size)) < size:
            return  # a truncated request has no effect
        time.sleep(bucket.latency_seconds)
        with bucket.lock:
            if (random_value := bucket.rng.random()) >= bucket.failure_rate / 2:
                response = bucket.handle_api_request(
                    self.command, urlsplit(self.path), self.headers, body
                )
            if random_value < bucket.failure_rate:
                response, bucket.failure_count = (503, None), bucket.failure_count + 1
        status, content, headers = (*response, {})[:3]
        if content is None:
            content = {"error": {"code": status, "message": "Simulated error."}}
        if isinstance(content, dict):
            content, headers = json.dumps(content).encode(), {"Content-Type": "application/json"}
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_PUT = do_DELETE = do_PATCH = do_GET


@contextlib.contextmanager
def serve_fake_bucket(latency_seconds=0.005, failure_rate=0.002):
    """Yields the server, and the environment variables that a process needs to use it."""
    with (
        FakeBucketServer(latency_seconds, failure_rate) as bucket,
        tempfile.TemporaryDirectory() as empty_directory,
    ):
        threading.Thread(target=bucket.serve_forever, daemon=True).start()
        try:
            yield bucket, bucket.make_environment(empty_directory)
        finally:
            bucket.shutdown()
    assert not bucket.unsupported_requests
