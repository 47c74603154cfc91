"""The stages, one file each: export, stamp, build, verify, bundle, check.

A stage describes its work as steps, which the runner caches and executes. A job's action runs in a worker and
imports the heavy libraries there, so that a run with nothing to do imports none of them.
"""
