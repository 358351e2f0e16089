"""The `simulate` command: rendered belts with known ground truth, as a COCO dataset or a video."""

from pathlib import Path

from coal_d2.data.writer import validate_dataset_output
from coal_d2.io.output import OutputDirectory
from coal_d2.simulation.coco_dataset import write_simulated_dataset
from coal_d2.simulation.simulator import Simulation
from coal_d2.simulation.video import validate_video_options, write_video
from coal_d2.utils.cpu import create_process_pool
from coal_d2.workflows.arguments import PathLike, ProgressWrapper, skip_progress, validate_positive

_MANIFEST_KEY = "data"  # the key of every command that writes a dataset
_IMAGES_PER_VAL_IMAGE = 5


def simulate_belt(
    simulation: Simulation,
    output_directory: PathLike,
    *,
    image_count: int = 200,
    video_seconds: float | None = None,
    belt_speed: float = 2.0,
    fps: float = 25.0,
    overwrite: bool = False,
    progress: ProgressWrapper = skip_progress,
) -> None:
    """Render a COCO dataset, or a video if `video_seconds` is set.

    Args:
        simulation: the preset, frame size, scale and seed.
        output_directory: receives the train and val splits, or belt.mp4 and truth.json.
        image_count: the total number of images. A fifth of them form the val split.
        video_seconds: the duration of the video.
        belt_speed: in m/s, for a video.
        fps: frames per second, for a video.
        overwrite: whether to replace an earlier dataset or video in `output_directory`.
        progress: reports the rendered images or frames.
    """
    output_directory = Path(output_directory)
    if video_seconds is not None:
        validate_positive(video_seconds, "--video")
        validate_video_options(belt_speed, fps)
    validate_dataset_output(output_directory, overwrite)
    with OutputDirectory(output_directory, _MANIFEST_KEY).stage() as staging_directory:
        if video_seconds is None:
            val_count = image_count // _IMAGES_PER_VAL_IMAGE
            image_counts = {"train": image_count - val_count, "val": val_count}
            with create_process_pool() as pool:
                write_simulated_dataset(simulation, staging_directory, image_counts, progress, pool)
        else:
            frame_count = max(1, round(video_seconds * fps))
            write_video(simulation, staging_directory, progress(range(frame_count), frame_count), belt_speed, fps)
