"""Where to cut a model between a device and a server."""
