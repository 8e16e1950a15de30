"""Python runs this at start-up in every process that has the stand-in's environment."""

from cubin_records import record_cubins

record_cubins()
