"""The speed benchmark behind speed.py.

`plan` crosses `jobs` with `inputs`. `runner` gives each case a process, in which `worker` times
one of `libraries`. `report` prints the records.
"""
