"""From a request to a video: the layer that the CLI, the nodes and the Python API share."""
