"""One frame's results as text: a line of JSON, or MOTChallenge rows."""

from houghnet.inference.replies import FrameReply
from houghnet.inference.result import Result
from houghnet.inference.video.frames import VideoFrame


def frame_reply(frame: VideoFrame, result: Result) -> FrameReply:
    return FrameReply(frame=frame.number, time=round(frame.time, 4), detections=result.detections)


def json_line(reply: FrameReply) -> str:
    return reply.model_dump_json(exclude_none=True) + "\n"


def mot_lines(reply: FrameReply) -> str:
    """frame, id, left, top, width, height, score, -1, -1, -1. Frames count from 1."""
    return "".join(
        f"{reply.frame + 1},{found.track_id},{x1:.2f},{y1:.2f},{x2 - x1:.2f},{y2 - y1:.2f},"
        f"{found.score:.4f},-1,-1,-1\n"
        for found in reply.detections
        for x1, y1, x2, y2 in [found.box]
    )
