"""The CPU time and peak memory of every main command, on models of many kinds.

`subjects` has the models. `commands` runs the commands, with `worker` holding an `Analyzer` and
`watch` measuring the processes. `cells` stores the measurements, `outliers` marks those that need
one of the `reasons`, and `tables` prints them.
"""
