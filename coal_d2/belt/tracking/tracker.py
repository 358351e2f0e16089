"""Tracking of each physical lump across frames.

Boxes are matched in belt-fixed coordinates: the calibration's belt units, minus the belt's displacement.
"""

import logging
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy.optimize import linear_sum_assignment

from coal_d2.belt.calibration import Calibration
from coal_d2.belt.sizing.shape import find_truncated_sides
from coal_d2.belt.tracking.box_matching import compute_clipped_iou, shift_boxes
from coal_d2.belt.tracking.motion import BeltMotion
from coal_d2.belt.tracking.picking import FrameGeometry, find_pick_point
from coal_d2.structures.boxes import compute_box_area, compute_box_intersection
from coal_d2.structures.lumps import Lumps
from coal_d2.utils.errors import CoalError

logger = logging.getLogger(__name__)

_MATCH_IOU = 0.35
_MIN_DUPLICATE_OVERLAP = 0.7  # fraction of a track's box that the box of its duplicate covers
_MAX_TRACK_AGE = 50  # keyframes without a match after which a track is removed
_MAX_SINGLE_FRAME_TRACKS = 5000
_MIN_SHORT_CLIP_LUMPS = 4  # enough to decide, at the end of a clip, whether its frames overlap
_MIN_REVERSE_DISTANCE = 0.03  # fraction of the shorter side of the field of view


@dataclass(frozen=True, eq=False)
class Observation:
    """One lump in one keyframe.

    Attributes:
        geometry: all the lumps of that keyframe.
        index: this lump's index among them.
        displacement: (2,) the belt's displacement at that keyframe.
        is_truncated: whether the image border truncates the lump.
        box: (4,) the lump's box in belt-fixed coordinates.
        window: (4,) the field of view in belt-fixed coordinates.
    """

    geometry: FrameGeometry
    index: int
    displacement: np.ndarray
    is_truncated: bool
    box: np.ndarray
    window: np.ndarray

    @cached_property
    def pick_point(self) -> np.ndarray:
        """(2,) the pick point in belt-fixed coordinates."""
        image_point = find_pick_point(self.geometry.get_crop(self.index))
        return self.geometry.calibration.to_belt(image_point)[0] - self.displacement


@dataclass(eq=False)
class Track:
    """One physical lump.

    Attributes:
        best_observation: the observation that the lump is measured from.
        quality_score: the rank of that observation.
        first_keyframe, last_keyframe: the indices of the first and last keyframes that matched.
        class_scores: the sum of the detection scores for each class id.
        hit_count, miss_count: the numbers of keyframes that should show the lump and did, or did not.
        is_finalized: whether it has been reported or rejected as a duplicate.
        is_reported: whether it has been reported.
        peak_displacement: for a track that started while the belt was reversed, the farthest displacement before.
        id: the sequence number, from 1, assigned when it is reported.
    """

    best_observation: Observation
    quality_score: float
    first_keyframe: int
    last_keyframe: int
    class_scores: dict[int, float] = field(default_factory=dict)
    hit_count: int = 0
    miss_count: int = 0
    is_finalized: bool = False
    is_reported: bool = False
    peak_displacement: np.ndarray | None = None
    id: int = 0

    def record_hit(self, keyframe: int, class_id: int, score: float) -> None:
        self.class_scores[class_id] = self.class_scores.get(class_id, 0) + score
        self.hit_count += 1
        self.last_keyframe = keyframe

    def is_confirmed(self, is_last_chance: bool) -> bool:
        """Return whether enough keyframes detected the lump. A single hit counts only at the last chance."""
        if self.hit_count == 1:
            return is_last_chance and self.miss_count <= 1
        return self.hit_count >= 0.5 * self.miss_count

    def is_duplicate_of(self, other: "Track") -> bool:
        """Return whether an overlapping track is the same lump and takes precedence.

        A lump whose mask changed too much to match starts a second track, which never shares a keyframe with the first.
        """
        is_disjoint_in_time = other.last_keyframe < self.first_keyframe or self.last_keyframe < other.first_keyframe
        return is_disjoint_in_time and (other.is_reported or other.hit_count > self.hit_count)


class Tracker:
    """Reports each lump once, in the order in which the pick points cross the reporting line.

    If the frames turn out not to overlap, all lumps of each frame are reported at once, as for independent images.

    Args:
        calibration: maps image pixels to belt units.
        line: the reporting line's position, from 0 where lumps enter the field of view to 1 where they leave it.
        speed: the belt's nominal speed in belt units per second, if known.

    Attributes:
        line_position: the reporting line's coordinate along the belt's direction, once that is known.
        has_disjoint_frames: whether frames are currently treated as independent images.
    """

    def __init__(self, calibration: Calibration, line: float = 0.6, speed: float | None = None) -> None:
        if not 0 <= line <= 1:
            raise CoalError(f"--line must be a fraction of the field of view in [0, 1], got {line}")
        self.calibration = calibration
        self.line = line
        self.speed = speed
        self.tracks: list[Track] = []
        self.motion = BeltMotion(np.array([0.0, 0, 1, 1]))  # replaced when the first frame's size is known
        self.line_position: float | None = None
        self.has_disjoint_frames = False

        self._keyframe = -1
        self._image_size: tuple[int, int] | None = None
        self._is_plain_scale = calibration.is_plain_scale
        self._last_id = 0
        self._recent_windows = np.zeros((0, 4))
        self._peak_displacement = np.zeros(2)
        self._is_behind_peak = False
        self._has_logged_reversal = False
        # Until frames are known to overlap, each observation is also stored as a separate track.
        self._single_frame_tracks: dict[Observation, Track] = {}

    def update(self, lumps: Lumps, time: float, encoder_position: float | None = None) -> list[Track]:
        """Match the lumps of a keyframe captured at `time`, and return the tracks to report."""
        if self._image_size is None:
            self._initialize_motion(lumps.image_size)
        elif self._image_size != lumps.image_size:
            raise CoalError(
                f"the frames changed size from {self._image_size} to {lumps.image_size}; "
                "set the camera to one resolution"
            )
        self._keyframe += 1
        geometry = FrameGeometry(lumps, self.calibration)
        boxes = self._compute_belt_boxes(geometry)
        self.motion.update(boxes, time, encoder_position)
        self.line_position = self._compute_line_position()
        self._update_reversal()

        has_overlap = self.motion.has_frame_overlap()
        if has_overlap is None and len(self._single_frame_tracks) > _MAX_SINGLE_FRAME_TRACKS:
            self._single_frame_tracks.clear()
        window = self._compute_window()
        fixed_boxes = shift_boxes(boxes, -self.motion.displacement)
        self._update_tracks(geometry, fixed_boxes, window, store_single_frame_tracks=not has_overlap)
        if has_overlap is False:
            return self._flush_single_frame_tracks()
        if has_overlap:
            self._single_frame_tracks.clear()
            self.has_disjoint_frames = False
        self._recent_windows = np.concatenate([self._recent_windows[1 - _MAX_TRACK_AGE :], window[None]])
        return self._finalize_tracks(window, is_keyframe=True)

    def extrapolate(self, time: float) -> list[Track]:
        """Return the tracks that have crossed the line by `time`, for a frame that was not segmented."""
        self.motion.extrapolate(time)
        return self._finalize_tracks(self._compute_window())

    def finish(self) -> list[Track]:
        """Return the unreported tracks at the end of the stream."""
        if self.motion.has_frame_overlap(_MIN_SHORT_CLIP_LUMPS) is False:
            return self._flush_single_frame_tracks()
        return self._finalize_tracks(self._compute_window(), is_end_of_stream=True)

    def get_pick_point(self, track: Track) -> np.ndarray:
        """Return the (2,) current position of a track's pick point, in belt units."""
        return track.best_observation.pick_point + self.motion.displacement

    def _initialize_motion(self, image_size: tuple[int, int]) -> None:
        self._image_size = image_size
        height, width = image_size
        edge_midpoints = self.calibration.to_belt(
            [[0, height / 2], [width, height / 2], [width / 2, 0], [width / 2, height]]
        )
        field_of_view = np.concatenate([edge_midpoints.min(0), edge_midpoints.max(0)])
        self.motion = BeltMotion(field_of_view, self.calibration.compute_belt_direction(image_size), self.speed)

    def _compute_belt_boxes(self, geometry: FrameGeometry) -> np.ndarray:
        if self._is_plain_scale:
            axes = [0, 1, 0, 1]
            return geometry.lumps.boxes * self.calibration.homography[axes, axes]
        hulls = map(geometry.compute_hull, range(len(geometry.lumps)))
        return np.array([[*hull.min(0), *hull.max(0)] for hull in hulls], float).reshape(-1, 4)

    def _compute_window(self) -> np.ndarray:
        """Return the field of view in belt-fixed coordinates."""
        return shift_boxes(self.motion.field_of_view, -self.motion.displacement)

    def _compute_line_position(self) -> float | None:
        direction = self.motion.direction
        if direction is None:
            return None
        center = (self.motion.field_of_view[:2] + self.motion.field_of_view[2:]) / 2
        return float(center @ direction) + (self.line - 0.5) * self.motion.compute_extent(direction)

    def _update_reversal(self) -> None:
        if self.motion.direction is None:
            return
        reverse_distance = float((self._peak_displacement - self.motion.displacement) @ self.motion.direction)
        self._is_behind_peak = reverse_distance > _MIN_REVERSE_DISTANCE * self.motion.min_extent
        if reverse_distance <= 0:
            self._peak_displacement = self.motion.displacement
            self._has_logged_reversal = False
        elif reverse_distance > self.motion.min_extent and not self._has_logged_reversal:
            self._has_logged_reversal = True
            logger.warning("The belt is running backwards, so no lump is reported; if it is not, fix --direction")

    def _match_tracks(self, boxes: np.ndarray, is_truncated: np.ndarray, window: np.ndarray) -> dict[int, Track]:
        """Return the track that is assigned to each matched box index."""
        if not self.tracks or not len(boxes):
            return {}
        observations = [track.best_observation for track in self.tracks]
        track_boxes = np.array([observation.box for observation in observations])
        track_windows = np.array([observation.window for observation in observations])
        is_track_truncated = np.array([observation.is_truncated for observation in observations])
        # Either box may be truncated, so they are compared only within the region that both frames showed.
        min_corners = np.maximum(track_windows[:, :2], window[:2])
        max_corners = np.minimum(track_windows[:, 2:], window[2:])
        is_pair_truncated = is_track_truncated[:, None] | is_truncated
        iou = compute_clipped_iou(track_boxes, boxes, min_corners, max_corners, is_pair_truncated)
        track_indices, box_indices = linear_sum_assignment(iou * (iou > _MATCH_IOU), maximize=True)
        return {
            int(box_index): self.tracks[track_index]
            for track_index, box_index in zip(track_indices, box_indices)
            if iou[track_index, box_index] > _MATCH_IOU
        }

    def _update_tracks(
        self, geometry: FrameGeometry, boxes: np.ndarray, window: np.ndarray, store_single_frame_tracks: bool
    ) -> None:
        lumps = geometry.lumps
        truncation_flags = find_truncated_sides(lumps).any(1)
        matched_tracks = self._match_tracks(boxes, truncation_flags, window)
        box_areas = compute_box_area(lumps.boxes).tolist()
        previous_miss_counts = self._count_previous_windows(boxes)
        detections = zip(lumps.classes.tolist(), lumps.scores.tolist(), truncation_flags.tolist())
        for index, (class_id, score, is_truncated) in enumerate(detections):
            # Complete observations rank by score. Truncated ones rank below them all, by area.
            quality_score = -1 / box_areas[index] if is_truncated else score
            track = matched_tracks.get(index)
            if track is None or quality_score > track.quality_score or store_single_frame_tracks:
                observation = Observation(geometry, index, self.motion.displacement, is_truncated, boxes[index], window)
            if store_single_frame_tracks:
                single_frame_track = Track(observation, quality_score, self._keyframe, self._keyframe)
                single_frame_track.record_hit(self._keyframe, class_id, score)
                self._single_frame_tracks[observation] = single_frame_track
            if track is None:
                track = Track(observation, quality_score, self._keyframe, self._keyframe)
                track.miss_count = previous_miss_counts[index]
                track.peak_displacement = self._peak_displacement if self._is_behind_peak else None
                self.tracks.append(track)
            elif quality_score > track.quality_score:
                track.best_observation = observation
                track.quality_score = quality_score
            track.record_hit(self._keyframe, class_id, score)

    def _count_previous_windows(self, boxes: np.ndarray) -> list[int]:
        """Return how many recent keyframes showed the center of each box."""
        x, y = (boxes[:, :2] + boxes[:, 2:]).T[..., None] / 2
        x0, y0, x1, y1 = self._recent_windows.T
        return ((x0 < x) & (x < x1) & (y0 < y) & (y < y1)).sum(1).tolist()

    def _flush_single_frame_tracks(self) -> list[Track]:
        if not self.has_disjoint_frames:
            logger.warning("The frames do not overlap, so each is measured as a separate image")
        self.has_disjoint_frames = True
        self.tracks = []
        tracks = list(self._single_frame_tracks.values())
        self._single_frame_tracks.clear()
        self._assign_ids(tracks)
        return tracks

    def _finalize_tracks(
        self, window: np.ndarray, is_keyframe: bool = False, is_end_of_stream: bool = False
    ) -> list[Track]:
        """Remove the expired tracks, and return those that are due, the farthest along the belt first."""
        if not self.tracks:
            return []
        direction = self.motion.direction
        line_position = self.line_position
        boxes = np.array([track.best_observation.box for track in self.tracks])
        centers = (boxes[:, :2] + boxes[:, 2:]) / 2
        has_exited = ((boxes[:, :2] >= window[2:]) | (boxes[:, 2:] <= window[:2])).any(1).tolist()
        is_visible = ((centers > window[:2]) & (centers < window[2:])).all(1).tolist()
        has_reached_line = [False] * len(boxes)
        if direction is not None:
            half_lengths = (boxes[:, 2:] - boxes[:, :2]) / 2 @ np.abs(direction)
            leading_edges = (centers + self.motion.displacement) @ direction + half_lengths
            has_reached_line = (leading_edges > line_position).tolist()

        active_tracks = []
        due_positions: dict[int, float] = {}  # maps a track's index to its pick point's position along the belt
        for index, track in enumerate(self.tracks):
            if is_keyframe and is_visible[index] and track.last_keyframe < self._keyframe:
                track.miss_count += 1
            is_expired = is_end_of_stream or has_exited[index] or self._keyframe - track.last_keyframe > _MAX_TRACK_AGE
            if not is_expired:
                active_tracks.append(track)
            # A lump that a reversed belt carries out of view before the line is not due, because it will return.
            may_be_due = is_end_of_stream or has_reached_line[index] or (has_exited[index] and line_position is None)
            if track.is_finalized or not may_be_due:
                continue
            # Between keyframes, a track with one hit and no miss does not wait for a second hit.
            is_last_chance = is_expired or not is_visible[index] or (not is_keyframe and track.miss_count == 0)
            if track.is_confirmed(is_last_chance):
                position = 0.0 if direction is None else float(self.get_pick_point(track) @ direction)
                if is_end_of_stream or has_exited[index] or (line_position is not None and position > line_position):
                    due_positions[index] = position

        if due_positions:
            self._mark_reported_tracks(list(due_positions), boxes)
        due_tracks = [self.tracks[index] for index in sorted(due_positions, key=lambda index: -due_positions[index])]
        reported_tracks = [track for track in due_tracks if track.is_reported]
        self.tracks = active_tracks
        self._assign_ids(reported_tracks)
        for track in reported_tracks:
            self._single_frame_tracks.pop(track.best_observation, None)
        return reported_tracks

    def _mark_reported_tracks(self, due_indices: list[int], boxes: np.ndarray) -> None:
        """Finalize the tracks at `due_indices`, and mark those that do not repeat a lump as reported."""
        due_boxes = boxes[due_indices, None]
        sides = due_boxes[..., 2:] - due_boxes[..., :2]
        min_intersections = _MIN_DUPLICATE_OVERLAP * sides[..., 0] * sides[..., 1]
        is_covered = compute_box_intersection(due_boxes, boxes) > min_intersections
        for index, is_covered_by in zip(due_indices, is_covered):
            track = self.tracks[index]
            covering_indices = is_covered_by.nonzero()[0].tolist()
            is_duplicate = any(track.is_duplicate_of(self.tracks[other_index]) for other_index in covering_indices)
            track.is_finalized = True
            track.is_reported = not (is_duplicate or self._has_crossed_before_reversal(track))

    def _has_crossed_before_reversal(self, track: Track) -> bool:
        """Return whether a reversed belt brought this lump back into view after it had crossed the line."""
        direction = self.motion.direction
        if self.line_position is None or direction is None or track.peak_displacement is None:
            return False
        return bool((track.best_observation.pick_point + track.peak_displacement) @ direction > self.line_position)

    def _assign_ids(self, tracks: list[Track]) -> None:
        for track in tracks:
            self._last_id += 1
            track.id = self._last_id
