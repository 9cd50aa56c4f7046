"""The child process of `speedup_apart`."""

import json
import pickle
import sys

from qanalyze.execute.timing import TimedModel, steady_speedup

if __name__ == "__main__":
    paths, runtime, feeds, limits = pickle.load(sys.stdin.buffer)
    speedup = steady_speedup([TimedModel(path, runtime, feeds) for path in paths], *limits)
    sys.stdout.write(f"\n{json.dumps(speedup)}")
