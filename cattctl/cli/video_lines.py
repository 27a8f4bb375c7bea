"""What `cattctl infer` prints of a video."""

from cattctl.engine.video.checks import clock_time
from cattctl.errors import listed
from cattctl.results import Episode, Result

MOST_EPISODES = 4  # of a label


def describe_video(result: Result) -> list[str]:
    """Return a line for each label that has episodes, and one on how much was judged. Other results give none."""
    if result.video is None:
        return []
    lines = []
    for label in result.prediction or ():
        spans = [_describe_episode(episode) for episode in result.episodes or () if episode.label == label]
        lines.append(f"{label}: {listed(spans, most=MOST_EPISODES)}")
    video = result.video
    lines.append(
        f"{clock_time(video.seconds)} long, {video.unjudged_share:.0%} not judged; "
        f"{video.frames:,} frames in {result.seconds.total:.1f} s"
    )
    return lines


def _describe_episode(episode: Episode) -> str:
    doubt = " (uncertain)" if episode.uncertain else ""
    return f"{clock_time(episode.start)} to {clock_time(episode.end)}{doubt}"
