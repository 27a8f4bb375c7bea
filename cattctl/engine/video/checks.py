"""Step 4 for a video: the reasons why a person should look, which its frames' reasons add up to."""

from collections.abc import Sequence

from cattctl.engine.video.timeline import DAMAGED, MISSING
from cattctl.errors import listed
from cattctl.results import Episode, Reason, Video

FOREIGN = "unlike_training"

MOST_UNJUDGED = 0.2  # of the video
LONGEST_UNJUDGED = 10.0  # seconds in a row
FEWEST_FRAMES = 2  # that can make an episode
FASTEST_CAMERA = 250  # frames a second
# Frames that are foreign, or in which a label may be present, matter once they add up to either of these.
NOTABLE_SECONDS = 1.0
NOTABLE_SHARE = 0.2

FAULT_WORDS = {
    "blurred": "blurred",
    "dark": "too dark",
    "glare": "burnt out",
    "blank": "all one colour",
    "bgr": "red and blue swapped",
    FOREIGN: "unlike the training images",
    DAMAGED: "damaged",
    MISSING: "no frames",
}


def review_video(video: Video, episodes: Sequence[Episode]) -> list[Reason]:
    """Return the reasons for a person to look at the video."""
    messages = {
        "uncertain": _find_uncertain_labels(video, episodes),
        FOREIGN: _find_foreign_frames(video),
        "unjudged": _find_too_few_frames(video) or _find_unjudged_time(video),
        "cut_short": _find_cut(video),
        "damaged_frames": _find_damage(video),
    }
    return [Reason(code, message) for code, message in messages.items() if message]


def uncertain_labels(video: Video, episodes: Sequence[Episode]) -> list[str]:
    """Return the labels that the video neither confirms nor rules out."""
    if video.judged_frames < FEWEST_FRAMES:
        return list(video.doubtful_seconds)
    return _doubtful_labels(video, episodes)


def clock_time(seconds: float) -> str:
    """Return a time as a player shows it, to a tenth of a second: 2:03.4, or 1:02:03.4."""
    minutes, tenths = divmod(round(10 * seconds), 600)
    hours, minutes = divmod(minutes, 60)
    start = f"{hours}:{minutes:02}" if hours else str(minutes)
    return f"{start}:{tenths / 10:04.1f}"


def fault_words(fault: str) -> str:
    """Return what a person would call a frame's fault."""
    return FAULT_WORDS.get(fault, fault)


def _doubtful_labels(video: Video, episodes: Sequence[Episode]) -> list[str]:
    """Return the labels that have no episode to rely on, although some frames may show them."""
    found = {episode.label for episode in episodes}
    reliable = {episode.label for episode in episodes if not episode.uncertain}
    judged_seconds = video.seconds * (1 - video.unjudged_share)
    labels = []
    for label, seconds in video.doubtful_seconds.items():
        if label not in reliable and (label in found or _is_notable(seconds, judged_seconds)):
            labels.append(label)
    return labels


def _find_uncertain_labels(video: Video, episodes: Sequence[Episode]) -> str | None:
    labels = _doubtful_labels(video, episodes)
    if not labels:
        return None
    parts = [f"{label} ({video.doubtful_seconds[label]:.1f} s)" for label in labels]
    return (
        f"The model can neither confirm nor rule out {listed(parts)}: its frames are uncertain, or too brief to make "
        "an episode. Have a person look at them."
    )


def _find_foreign_frames(video: Video) -> str | None:
    seconds = video.unjudged_seconds.get(FOREIGN, 0.0)
    if not _is_notable(seconds, video.seconds):
        return None
    return (
        f"{seconds:.1f} s of it does not look like the images that the model learned from, and was not judged. "
        "Check what it shows there, and the scope."
    )


def _find_too_few_frames(video: Video) -> str | None:
    if not video.judged_frames:
        return f"No frame could be judged{_causes(video)}, so this says nothing about any label. Have a person look."
    if video.dropped_frames > max(video.frames, FASTEST_CAMERA * video.seconds):
        return (
            f"Its frames came faster than a camera's, and {video.dropped_frames:,} were dropped. "
            "Give a recording to `infer`, and not to `stream`."
        )
    if video.dropped_frames > video.frames and video.frames < FEWEST_FRAMES * video.seconds:
        return (
            f"Most frames were dropped, and only {video.frames / video.seconds:.1f} a second were looked at, so a "
            "finding that lasts a second can be missed. Do less work in the loop, or use a faster machine."
        )
    if video.judged_frames < FEWEST_FRAMES:
        return "Only one frame could be judged, which is too few for an episode. Score that frame as an image."
    return None


def _find_unjudged_time(video: Video) -> str | None:
    if video.unjudged_share > MOST_UNJUDGED:
        return f"{video.unjudged_share:.0%} of it could not be judged{_causes(video)}. Have a person look at that."
    if video.longest_unjudged >= LONGEST_UNJUDGED:
        return f"{video.longest_unjudged:.0f} s in a row could not be judged. Have a person look at that part."
    return None


def _find_cut(video: Video) -> str | None:
    if not video.is_cut:
        return None
    return "The file was cut short or never closed, so the end of the procedure may be missing. Copy it again."


def _find_damage(video: Video) -> str | None:
    if DAMAGED not in video.unjudged_seconds or video.is_cut:
        return None
    return f"Damaged frames were left out, for {video.unjudged_seconds[DAMAGED]:.1f} s. Copy the file again."


def _causes(video: Video) -> str:
    causes = [f"{fault_words(fault)} for {seconds:.1f} s" for fault, seconds in video.unjudged_seconds.items()]
    return f" ({', '.join(causes)})" if causes else ""


def _is_notable(seconds: float, whole: float) -> bool:
    return seconds >= NOTABLE_SECONDS or seconds > NOTABLE_SHARE * whole
