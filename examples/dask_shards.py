"""Measure a model on shards of the data in a local Dask cluster, and merge the results.

    python examples/dask_shards.py MODEL DATA [--shards 4] [--json FILE]

The merged figures are those of one `qanalyze stats` on all the data. On a real cluster, pass its
address to `Client`; the workers must see the same files. Needs `pip install ".[dask]"`.
"""

import argparse

from dask.distributed import Client

import qanalyze


def sharded_stats(client: Client, model: str, data: str, shards: int):
    """`qanalyze.stats(model, data)`, with each shard measured by a worker."""
    # Calibrate once. Without a shared recipe, every shard would calibrate on all the data.
    recipe = qanalyze.quantize(model, data).recipe
    parts = [
        client.submit(qanalyze.stats, model, data, recipe=recipe, shard=(index, shards), threads=1)
        for index in range(1, shards + 1)
    ]
    return qanalyze.merge(client.gather(parts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--shards", type=int, default=4)
    parser.add_argument("--json", metavar="FILE", help="save the merged result")
    arguments = parser.parse_args()
    with Client(host="127.0.0.1", threads_per_worker=1, dashboard_address=None) as client:
        result = sharded_stats(client, arguments.model, arguments.data, arguments.shards)
    if arguments.json:
        result.to_json(arguments.json)
    print(result)


if __name__ == "__main__":
    main()
