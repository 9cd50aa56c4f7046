"""The code that runs inside the user's program, and watches its onnxruntime sessions.

That program may live in another environment. So this package runs on Python 3.8, and imports only
itself, the standard library and numpy. It is copied into a temporary folder, the spool, and leaves
all that it learns in files there at once, as a worker may be terminated without warning:

    settings.json         what to do, written by qanalyze
    log.jsonl             a line for each model that was opened, and for each problem
    DIGEST/tallies/0      one process's calls of the model, and their time
    DIGEST/copy/          the model and its external data
    DIGEST/feeds/         the sample of its feeds
"""
