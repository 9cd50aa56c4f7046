"""Where to cut a model between a device and a server, and how to send what crosses."""
