"""The FastAPI application and its routes. docs/links.md describes them."""

import math
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Body, Depends, FastAPI, HTTPException, Query, Request
from fastapi import Path as PathParameter
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse, Response, StreamingResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.background import BackgroundTask

from coal_d2 import __version__
from coal_d2.service.camera import Camera
from coal_d2.service.camera_setup import CalibrationOverride
from coal_d2.service.config.fields import format_key
from coal_d2.service.plant import Plant
from coal_d2.service.protocols.prometheus import render_metrics
from coal_d2.service.saved_frames import MAX_SAVED_FRAMES, SavedFrames, make_file_stem
from coal_d2.service.store import DAY, MINUTE
from coal_d2.service.web import downloads, history
from coal_d2.utils.errors import CoalError

_STATIC_DIRECTORY = Path(__file__).with_name("static")
_MAX_CONCURRENT_DOWNLOADS = 2
_DOWNLOAD_CHUNK_BYTES = 2**16
_MAX_STATUS_ALARMS = 100
_SHIFTS_PER_MONTH = 3 * 31

_download_semaphore = threading.BoundedSemaphore(_MAX_CONCURRENT_DOWNLOADS)
# FastAPI runs a route that is not `async` in a thread pool. Every route that may block must be of that kind.
router = APIRouter()


def create_app(plant: Plant) -> FastAPI:
    # The interactive documentation is disabled, because it loads scripts from the internet.
    app = FastAPI(title="coal-d2", version=__version__, openapi_url="/api/openapi.json", docs_url=None, redoc_url=None)
    app.state.plant = plant
    app.include_router(router)
    app.mount("/static", StaticFiles(directory=_STATIC_DIRECTORY))
    for error_type in (RequestValidationError, CoalError, sqlite3.Error, OSError):
        app.add_exception_handler(error_type, _handle_error)
    return app


async def _handle_error(_request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        details = error.errors()[0]
        parameter_name = format_key(details["loc"][1:])  # the first element is "query", "path" or "body"
        return JSONResponse({"detail": f"{parameter_name}: {details['msg']}"}, status_code=422)
    if isinstance(error, CoalError):
        return JSONResponse({"detail": str(error)}, status_code=422)
    return JSONResponse({"detail": "the data directory is temporarily unavailable"}, status_code=503)


async def _get_plant(request: Request) -> Plant:
    return request.app.state.plant


CurrentPlant = Annotated[Plant, Depends(_get_plant)]


async def _get_camera(plant: CurrentPlant, camera: str) -> Camera:
    if camera not in plant.cameras:
        raise HTTPException(404, "there is no such camera")
    return plant.cameras[camera]


SelectedCamera = Annotated[Camera, Depends(_get_camera)]
Timestamp = Annotated[float | None, Query(ge=7 * DAY, le=2**33, description="A Unix time.")]
StepSeconds = Annotated[int | None, Query(ge=MINUTE, le=2**31, description="Seconds.")]
AlarmId = Annotated[int, PathParameter(ge=1, le=2**53)]
AlarmCount = Annotated[int, Query(ge=1, le=1000)]
ShiftCount = Annotated[int, Query(ge=1, le=200)]
FrameCount = Annotated[int, Body(embed=True, ge=1, le=100)]


@contextmanager
def _limit_concurrent_downloads() -> Iterator[None]:
    if not _download_semaphore.acquire(blocking=False):
        raise HTTPException(429, "too many concurrent downloads; try again in a moment")
    try:
        yield
    finally:
        _download_semaphore.release()


def _build_attachment_headers(camera_name: str, suffix: str) -> dict[str, str]:
    return {"content-disposition": f'attachment; filename="{make_file_stem(camera_name)}-{suffix}"'}


@router.get("/", include_in_schema=False)
async def get_page() -> Response:
    return FileResponse(_STATIC_DIRECTORY / "index.html")


@router.get("/healthz")
async def get_health(plant: CurrentPlant) -> Response:
    """Return 200 while the service updates its values, regardless of the cameras' states."""
    if plant.is_stalled:
        return JSONResponse({"status": "stuck"}, status_code=503)
    return JSONResponse({"status": "ok"})


@router.get("/metrics")
async def get_metrics(plant: CurrentPlant) -> Response:
    """Return the tags as Prometheus metrics."""
    return Response(render_metrics(plant), media_type=CONTENT_TYPE_LATEST)


@router.get("/api/cameras")
async def list_cameras(plant: CurrentPlant) -> Response:
    """Return each camera's live values and their qualities."""
    return JSONResponse([camera.to_json() for camera in plant.readings.cameras])


@router.get("/api/status")
def get_status(plant: CurrentPlant) -> Response:
    """Return the service's state, the live values, and the active and then the unacknowledged alarms, newest first."""
    readings = plant.readings
    alarms = sorted(plant.alarms.get_open_alarms(), key=lambda alarm: (alarm.is_active, alarm.id), reverse=True)
    timezone = plant.config.timezone
    status = {
        "name": plant.config.name,
        "version": __version__,
        "timezone": timezone.key if timezone else None,
        "time": readings.time,
        "watchdog": readings.watchdog,
        "unacknowledged": sum(not alarm.is_acknowledged for alarm in alarms),
        "alarms": [alarm.to_json() for alarm in alarms[:_MAX_STATUS_ALARMS]],
        "cameras": [camera.to_json() for camera in readings.cameras],
    }
    return JSONResponse(status)


@router.get("/api/picture.jpg")
async def get_preview(plant: CurrentPlant, camera: SelectedCamera) -> Response:
    """Return the live image with its instances drawn, or 204 if there is none."""
    preview = plant.request_preview(camera.name)
    if preview is None:
        return Response(status_code=204)
    return Response(preview.jpeg, media_type="image/jpeg")


@router.get("/api/sizes")
def get_sizes(plant: CurrentPlant, camera: SelectedCamera, start: Timestamp = None, end: Timestamp = None) -> Response:
    """Return the metrics, histogram and passing curve of a time range, or by default of the live window."""
    if start is None and end is None:
        window = camera.window_statistics
        statistics = window if window.quality == "good" else camera.last_material_statistics
        return JSONResponse({**history.build_distribution_json(statistics), "quality": window.quality})
    total = plant.store.get_total(camera.name, *history.resolve_time_range(start, end))
    return JSONResponse(history.build_distribution_json(history.exclude_downtime(total)))


@router.get("/api/trend")
def get_trend(
    plant: CurrentPlant,
    camera: SelectedCamera,
    start: Timestamp = None,
    end: Timestamp = None,
    step: StepSeconds = None,
) -> Response:
    """Return the metrics of each step. A step without measurements has null values and the quality `bad`."""
    trend_range = history.resolve_trend_range(plant.config.timezone, start, end, step)
    return JSONResponse(history.build_trend_json(plant, camera.name, trend_range))


@router.get("/api/shifts")
def list_shifts(plant: CurrentPlant, camera: SelectedCamera, count: ShiftCount = 6, end: Timestamp = None) -> Response:
    """Return the totals of `count` shifts, from the one that contains `end` backward."""
    return JSONResponse(history.build_shifts_json(plant, camera.name, count, end))


@router.get("/api/alarms")
def list_alarms(
    plant: CurrentPlant, camera: str | None = None, end: Timestamp = None, count: AlarmCount = 50
) -> Response:
    """Return the last `count` alarms that were raised before `end`, newest first."""
    alarms = plant.store.get_alarms(count, camera, end=end or math.inf)
    return JSONResponse([alarm.to_json() for alarm in alarms])


@router.get("/api/alarms/{number}/picture.jpg")
def get_alarm_snapshot(plant: CurrentPlant, number: AlarmId) -> Response:
    """Return the image of the alarm whose id is `number`."""
    jpeg = plant.store.get_snapshot(number)
    if jpeg is None:
        raise HTTPException(404, "there is no such picture")
    return Response(jpeg, media_type="image/jpeg")


@router.post("/api/alarms/{number}/acknowledge")
def acknowledge_alarm(plant: CurrentPlant, number: AlarmId) -> Response:
    """Acknowledge the alarm whose id is `number`, and return it."""
    alarm = plant.store.get_alarm(number)
    if alarm is None:
        raise HTTPException(404, "there is no such alarm")
    return JSONResponse(plant.alarms.acknowledge(alarm, time.time()).to_json())


@router.post("/api/alarms/acknowledge", status_code=204)
def acknowledge_alarms(plant: CurrentPlant, up_to: Annotated[int, Body(embed=True)], camera: str | None = None) -> None:
    """Acknowledge the alarms with an id of at most `up_to`, which excludes those that the client has not seen."""
    for alarm in plant.alarms.get_open_alarms():
        if alarm.id <= up_to and camera in (None, alarm.camera):
            plant.alarms.acknowledge(alarm, time.time())


@router.get("/api/setup")
def get_setup(plant: CurrentPlant, camera: SelectedCamera) -> Response:
    """Return the camera's limits, frame size, belt outline and scale."""
    calibration = camera.setup.calibration
    roi_polygon = calibration.roi_polygon
    height, width = camera.preview.frame_size if camera.preview else (None, None)
    has_uniform_scale = camera.has_scale and not camera.config.camera_file
    setup = {
        **camera.config.model_dump(include={"target", "bands", "oversize_mm", "window_seconds"}),
        "width": width,
        "height": height,
        "is_drawn": camera.setup.get_override() is not None,
        "outline": None if roi_polygon is None else roi_polygon.tolist(),
        "mm_per_pixel": float(calibration.homography[0, 0]) if has_uniform_scale else None,
        "has_camera_file": bool(camera.config.camera_file),
        "saved_frames": len(SavedFrames(plant.config.data, camera.name).list_paths()),
    }
    return JSONResponse(setup)


@router.put("/api/setup", status_code=204)
def put_setup(plant: CurrentPlant, camera: SelectedCamera, override: CalibrationOverride) -> None:
    """Override the belt outline and the scale of the plant file."""
    if camera.preview is None or camera.preview.frame_size != (override.height, override.width):
        raise CoalError(f"the camera has not delivered a frame of {override.width}x{override.height} pixels")
    plant.set_calibration_override(camera.name, override)


@router.delete("/api/setup", status_code=204)
def delete_setup(plant: CurrentPlant, camera: SelectedCamera) -> None:
    """Revert to the belt outline and the scale of the plant file."""
    plant.set_calibration_override(camera.name, None)


@router.post("/api/accept-view", status_code=204)
def reset_background_model(plant: CurrentPlant, camera: SelectedCamera) -> None:
    """Learn the background again, after the camera has been moved deliberately."""
    plant.reset_background_model(camera.name)


@router.post("/api/frames", status_code=202)
def save_frames(plant: CurrentPlant, camera: SelectedCamera, count: FrameCount) -> Any:
    """Start saving `count` frames, one per second."""
    saved_frames = SavedFrames(plant.config.data, camera.name)
    if len(saved_frames.list_paths()) + count > MAX_SAVED_FRAMES:
        raise CoalError(f"a camera has at most {MAX_SAVED_FRAMES} saved frames; move them out of the data directory")
    plant.request_saved_frames(camera.name, count)
    return {"folder": saved_frames.directory.relative_to(plant.config.data).as_posix()}


@router.get("/api/frames.zip")
def download_frames(plant: CurrentPlant, camera: SelectedCamera) -> Response:
    saved_frames = SavedFrames(plant.config.data, camera.name)
    if not saved_frames.list_paths():
        raise HTTPException(404, "no frame has been saved")
    with _limit_concurrent_downloads():
        archive = saved_frames.create_archive()
    return StreamingResponse(
        iter(partial(archive.read, _DOWNLOAD_CHUNK_BYTES), b""),
        headers=_build_attachment_headers(camera.name, "frames.zip"),
        media_type="application/zip",
        background=BackgroundTask(archive.close),
    )


@router.get("/api/trend.csv")
def download_trend(
    plant: CurrentPlant,
    camera: SelectedCamera,
    start: Timestamp = None,
    end: Timestamp = None,
    step: StepSeconds = None,
) -> Response:
    with _limit_concurrent_downloads():
        trend_range = history.resolve_trend_range(
            plant.config.timezone, start, end, step, max_points=downloads.MAX_CSV_ROWS
        )
        content = downloads.render_trend_csv(plant, camera.name, trend_range)
    return Response(content, headers=_build_attachment_headers(camera.name, "trend.csv"), media_type="text/csv")


@router.get("/api/shifts.csv")
def download_shifts(plant: CurrentPlant, camera: SelectedCamera, count: ShiftCount = _SHIFTS_PER_MONTH) -> Response:
    with _limit_concurrent_downloads():
        content = downloads.render_shifts_csv(plant, camera.name, count)
    return Response(content, headers=_build_attachment_headers(camera.name, "shifts.csv"), media_type="text/csv")


@router.get("/api/alarms.csv")
def download_alarms(
    plant: CurrentPlant, camera: str | None = None, start: Timestamp = None, end: Timestamp = None
) -> Response:
    with _limit_concurrent_downloads():
        content = downloads.render_alarms_csv(plant, camera, *history.resolve_time_range(start, end))
    headers = _build_attachment_headers(camera or plant.config.name, "alarms.csv")
    return Response(content, headers=headers, media_type="text/csv")


@router.get("/api/report.html")
def download_report(
    plant: CurrentPlant, camera: SelectedCamera, start: Timestamp = None, end: Timestamp = None
) -> Response:
    with _limit_concurrent_downloads():
        trend_range = history.resolve_trend_range(plant.config.timezone, start, end)
        content = downloads.render_report(plant, camera.name, trend_range)
    return Response(content, headers=_build_attachment_headers(camera.name, "report.html"), media_type="text/html")
