"""The studio's HTTP server. It rejects other origins, and serves only the studio's files."""

import asyncio
import contextlib
import ipaddress
import json
import logging
import signal
import socket
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import fastapi
import pydantic
import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response, UploadFile
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from ufc_jax.data.images import open_image
from ufc_jax.errors import UserError
from ufc_jax.storage.runs import StepSelector
from ufc_jax.studio.backend import THUMBNAIL_SIZE, StudioBackend
from ufc_jax.studio.forms import MAX_IMAGE_COUNT, GenerationForm
from ufc_jax.studio.output_directory import OutputDirectory, encode_png

log = logging.getLogger(__name__)

PAGE_DIRECTORY = Path(__file__).parent / "page"
MAX_UPLOAD_BYTES = 50 * 2**20
MAX_UPLOAD_COUNT = 8
MAX_QUEUED_REQUESTS = 64
PREVIEW_SIZE = 1024  # pixels along the longest side
RESPONSE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
UPLOAD_SIZE_ERROR = f"An upload exceeds the maximum of {MAX_UPLOAD_BYTES >> 20} MiB."
FORM_ERRORS = {
    "seed": "The seed must be an integer.",
    "num": f"The count must be from 1 to {MAX_IMAGE_COUNT}.",
}


def _make_json_response(value: Any, status: int = 200) -> Response:
    """Escapes to ASCII, because user text may contain lone surrogates."""
    return Response(json.dumps(value), status, media_type="application/json")


def _make_error_response(message: str, status: int) -> Response:
    return _make_json_response({"detail": message}, status)


def _is_localhost_or_ip(hostname: str) -> bool:
    with contextlib.suppress(ValueError):
        return hostname == "localhost" or ipaddress.ip_address(hostname) is not None
    return False


def _check_request(request: Request, is_loopback: bool) -> Response | None:
    """Returns an error response if `request` must be rejected."""
    if is_loopback and not _is_localhost_or_ip(request.url.hostname or ""):  # DNS rebinding
        return _make_error_response("Open the studio through localhost or an IP address.", 403)
    if request.method != "POST":
        return None
    origin = request.headers.get("origin", request.url.netloc).rpartition("//")[2]
    if origin != request.url.netloc and request.headers.get("sec-fetch-site") != "same-origin":
        return _make_error_response("The studio rejects cross-origin requests.", 403)
    if "transfer-encoding" in request.headers:
        return _make_error_response("A request must have a Content-Length header.", 411)
    max_bytes = MAX_UPLOAD_BYTES * (MAX_UPLOAD_COUNT if request.url.path == "/generate" else 1)
    is_too_large = int(request.headers.get("content-length", 0)) > max_bytes
    return _make_error_response(UPLOAD_SIZE_ERROR, 413) if is_too_large else None


def _parse_form(text: str) -> GenerationForm:
    try:
        return GenerationForm.model_validate_json(text)
    except pydantic.ValidationError as error:
        field = str(next(iter(error.errors()[0]["loc"]), "form"))
        raise UserError(FORM_ERRORS.get(field, f"The request's {field} is invalid.")) from None


def _add_image_routes(app: FastAPI, output_directory: OutputDirectory) -> None:
    def find_result(name: str) -> Path:
        if not output_directory.read_metadata(name):
            raise HTTPException(404, f"There is no result {name}.")
        return output_directory.path / name

    def get_resized_result(name: str, max_side: int) -> Response:
        content = encode_png(open_image(find_result(name), name), max_side)
        return Response(content, media_type="image/png")

    app.get("/results/{name}")(lambda name: FileResponse(find_result(name), media_type="image/png"))
    app.get("/previews/{name}")(lambda name: get_resized_result(name, PREVIEW_SIZE))
    app.get("/thumbnails/{name}")(lambda name: get_resized_result(name, THUMBNAIL_SIZE))

    @app.get("/inputs/{name}")
    def get_input(name: str) -> Response:
        if not (path := output_directory.find_input(name)):
            raise HTTPException(404, f"The input {name} no longer exists.")
        return FileResponse(path, media_type="image/png")

    @app.post("/preview")
    async def decode_upload(request: Request, name: str = "The file") -> Response:
        image = await asyncio.to_thread(open_image, await request.body(), name)
        content = await asyncio.to_thread(encode_png, image, PREVIEW_SIZE)
        headers = {"Image-Size": f"{image.width}x{image.height}"}
        return Response(content, media_type="image/png", headers=headers)


def make_app(backend: StudioBackend, is_loopback: bool, executor: ThreadPoolExecutor) -> FastAPI:
    app, queue_slots = FastAPI(openapi_url=None), asyncio.Semaphore(1 + MAX_QUEUED_REQUESTS)

    @app.middleware("http")
    async def filter_request(
        request: Request, call_next: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        response = _check_request(request, is_loopback) or await call_next(request)
        response.headers.update(RESPONSE_HEADERS)
        return response

    @app.exception_handler(UserError)
    @app.exception_handler(OSError)
    def handle_error(_: Request, error: Exception) -> Response:
        return _make_error_response(str(error), 400)

    @app.post("/generate")
    async def generate_images(
        form: Annotated[str, fastapi.Form()], files: list[UploadFile] | None = None
    ) -> Response:
        if any((file.size or 0) > MAX_UPLOAD_BYTES for file in files or ()):
            raise HTTPException(413, UPLOAD_SIZE_ERROR)
        if queue_slots.locked():
            raise HTTPException(503, f"{MAX_QUEUED_REQUESTS} requests are already queued.")

        def run_job() -> object:
            return backend.generate_images(
                _parse_form(form), [file.file.read() for file in files or ()]
            )

        async with queue_slots:
            return _make_json_response(await asyncio.wrap_future(executor.submit(run_job)))

    app.get("/")(lambda: FileResponse(PAGE_DIRECTORY / "index.html"))
    app.get("/model")(lambda: _make_json_response(backend.describe_model()))
    app.get("/checkpoints")(lambda: _make_json_response(backend.list_checkpoints()))
    app.get("/history")(lambda before="": _make_json_response(backend.get_history_page(before)))
    app.mount("/page", StaticFiles(directory=PAGE_DIRECTORY))
    _add_image_routes(app, backend.output_directory)
    return app


def _open_listener(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on {host}:{port}: {error}. Try another --port.") from None


@contextlib.contextmanager
def run_server(
    source: str, output_path: Path, host: str, port: int, step: StepSelector = None
) -> Iterator[str]:
    """Compiles the model, serves it from a background thread, and yields the page's URL."""
    with _open_listener(host, port) as listener, ThreadPoolExecutor(1) as executor:
        backend = StudioBackend(source, output_path, step)
        log.info("Compiling...")
        backend.compile_defaults()
        address, port, *_ = listener.getsockname()
        app = make_app(backend, ipaddress.ip_address(address).is_loopback, executor)
        server = uvicorn.Server(
            uvicorn.Config(app, log_level="error", lifespan="off", ws="none", proxy_headers=False)
        )
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            yield f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        finally:
            server.should_exit = True
            thread.join()


def serve_until_stopped(
    source: str, output_path: Path, host: str, port: int, step: StepSelector = None
) -> None:
    """Serves the studio until SIGINT or SIGTERM."""
    with run_server(source, output_path, host, port, step) as url:
        stop_event = threading.Event()
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, lambda *_: stop_event.set())
        log.info("Open %s. Results are saved in %s. Press Ctrl-C to stop.", url, output_path)
        stop_event.wait()
