"""Decoded frames to RGB, by their colour tags."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream

log = logging.getLogger(__name__)

# FFmpeg's codes
_UNTAGGED, _FULL_RANGE, _HDR_CURVES = 2, 2, (16, 18)


class Colours:
    """Converts one stream's frames to RGB with FFmpeg's scale filter.

    PyAV's own conversion ignores tags in some versions, and its rounding darkens the picture.
    """

    def __init__(self, stream: VideoStream) -> None:
        import av

        self._options = "flags=bicubic+accurate_rnd+full_chroma_int"
        if stream.codec_context.color_trc in _HDR_CURVES:
            if av.library_versions["libswscale"] >= (9,):
                self._options += ":out_transfer=bt709:out_primaries=bt709:intent=perceptual"
            else:
                log.warning("This HDR video will look pale: update PyAV, or export it as SDR")
        self._kind: tuple[Any, ...] = ()

    def __call__(self, frame: VideoFrame) -> np.ndarray:
        """uint8 [H, W, 3]."""
        kind = (frame.width, frame.height, frame.format.name, frame.colorspace, frame.color_range)
        if kind != self._kind:
            self._kind, self._graph = kind, self._build(frame)
        self._graph.push(frame)
        return self._graph.pull().to_ndarray()

    def _build(self, frame: VideoFrame) -> Any:
        from av.filter import Graph

        options = self._options
        high_definition = frame.width >= 1280 or frame.height > 576
        if frame.colorspace == _UNTAGGED and frame.color_range != _FULL_RANGE and high_definition:
            options += ":in_color_matrix=bt709"  # as players guess
        source = (
            f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/1000"
            f":colorspace={frame.colorspace}:range={frame.color_range}"
        )
        graph = Graph()
        filters = [
            ("buffer", source),
            ("scale", options),
            ("format", "rgb24"),
            ("buffersink", None),
        ]
        graph.link_nodes(*(graph.add(name, arguments) for name, arguments in filters)).configure()
        return graph
